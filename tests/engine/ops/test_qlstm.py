"""`qlstm`: its results, its states, stored groups, and what it refuses."""

import itertools
from functools import partial

import numpy as np
import pytest

from examples.random_lstm import Variant, random_lstm
from gemmserve import Engine, GemmserveError, Tensor, TensorInfo
from gemmserve.engine.compile.form import split
from gemmserve.engine.ops.qlstm import Qlstm, layer
from gemmserve.kernels.reference import ReferenceBackend
from tests.engine.expected import refused
from tests.serving import BorrowedDevice, engine_with

VARIANTS = [Variant(*flags) for flags in itertools.product([False, True], repeat=4)]
FULL = Variant(peephole=True, projection=True, layer_norm=True)
CLIPS = {"cell_clip": 0.6, "projection_clip": 0.3}
STATES = ("output_state_in", "cell_state_in")


def small(variant=FULL, steps=3):
    return random_lstm(variant, steps, batch=2, features=5, cells=6, outputs=4)


def like(tensor, data=None, **changes):
    quantization = {"scale": tensor.scale, "zero_point": tensor.zero_point} | changes
    return Tensor(tensor.data if data is None else data, **quantization)


def carried(results):
    return dict(zip(STATES, (results["output_state_out"], results["cell_state_out"]), strict=True))


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in got.items():
        assert tensor.info == expected[name].info, name
        np.testing.assert_array_equal(tensor.data, expected[name].data, name)


@pytest.fixture(scope="module")
def reference():
    with engine_with(BorrowedDevice(ReferenceBackend())) as engine:
        yield engine


def test_every_variant_equals_the_reference(each_engine, reference):
    for variant in VARIANTS:
        fields = small(variant) | (CLIPS if variant.cifg else {})
        assert_same(each_engine.qlstm(**fields), reference.qlstm(**fields))


def test_200_steps_in_one_call_equal_200_calls(each_engine):
    fields = small(steps=200)
    x = fields.pop("input")
    whole = each_engine.qlstm(x, **fields)
    states = {name: fields.pop(name) for name in STATES}
    each_engine.weights.put("lstm", fields)
    for row, expected in zip(x.data, whole["output"].data, strict=True):
        results = each_engine.qlstm(like(x, row), weights="lstm", **states)
        np.testing.assert_array_equal(results["output"].data, expected)
        states = carried(results)
    assert_same(states, carried(whole))


def test_clips_bound_raw_values(engine):
    fields = small(steps=30) | CLIPS
    results = engine.qlstm(**fields)
    for name, limit in (("cell_state_out", "cell_clip"), ("output", "projection_clip")):
        assert np.abs(results[name].data).max() == int(CLIPS[limit] / results[name].scale)


def test_states_without_data_start_at_real_zero(api):
    fields = small()
    states = {name: fields.pop(name) for name in STATES}
    zeros = {name: like(s, np.full_like(s.data, s.zero_point)) for name, s in states.items()}
    expected = api.qlstm(**fields, **zeros)
    assert_same(api.qlstm(**fields, **{name: s.info for name, s in states.items()}), expected)
    alone = {name: {"scale": s.scale, "zero_point": s.zero_point} for name, s in states.items()}
    assert_same(api.qlstm(**fields, **alone), expected)


def test_a_group_supplies_whatever_the_request_leaves_out(api):
    fields = small() | CLIPS
    x = fields.pop("input")
    api.weights.put("whole-lstm", fields)
    assert_same(api.qlstm(x, weights="whole-lstm"), api.qlstm(x, **fields))
    changes = {"cell_clip": 0, "cell_gate_bias": [9_000_000] * 6}
    assert_same(api.qlstm(x, weights="whole-lstm", **changes), api.qlstm(x, **fields | changes))
    raw = {name: fields[name].data for name in STATES}
    assert_same(api.qlstm(x, weights="whole-lstm", **raw), api.qlstm(x, **fields))


def test_a_float_input_is_quantized_to_input_scale(api):
    fields = small()
    x = fields.pop("input")
    fields |= {"input_scale": x.scale, "input_zero_point": x.zero_point}
    reals = np.asfortranarray((np.float64(x.data) - x.zero_point) * x.scale)
    assert_same(api.qlstm(reals, **fields), api.qlstm(x, **fields))
    assert_same(api.qlstm(x.data, **fields), api.qlstm(x, **fields))


def test_the_rows_of_a_single_step_do_not_affect_each_other(engine):
    fields = small()
    fields["input"] = like(fields["input"], fields["input"].data[0])
    both = engine.qlstm(**fields)
    second = {name: like(fields[name], fields[name].data[1:]) for name in ("input", *STATES)}
    for name, tensor in engine.qlstm(**fields | second).items():
        np.testing.assert_array_equal(tensor.data, both[name].data[1:])


def test_single_steps_can_join_a_batch_unless_a_fixed_state_has_rows(server):
    def row_fields(**fields):
        return server.core.plans.get(split(Qlstm, fields)[0]).row_fields

    fields = small()
    sequence = fields.pop("input")
    step = like(sequence, sequence.data[0])
    states = {name: fields[name] for name in STATES}
    server.client.weights.put("two-rows", fields)
    server.client.weights.put(
        "one-row", fields | {k: like(v, v.data[0]) for k, v in states.items()}
    )
    assert row_fields(input=step, weights="two-rows", **states) == ("input", *STATES)
    assert row_fields(input=step, weights="one-row") == ("input",)
    assert row_fields(input=step, weights="two-rows") == ()
    assert row_fields(input=sequence, weights="one-row") == ()


def test_validate_describes_the_results(api):
    fields = small()
    described = {k: v.info if isinstance(v, Tensor) else v for k, v in fields.items()}
    expected = {name: tensor.info for name, tensor in api.qlstm(**fields).items()}
    assert api.validate("qlstm", **described) == expected


GOOD = small()
NO_INPUT_GATE = dict.fromkeys(
    ["input_to_input_weights", "recurrent_to_input_weights", "input_gate_bias"]
)


def changed(name, data=None, **changes):
    return {name: like(GOOD[name], data, **changes)}


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        *(
            ({name: None}, name)
            for name in GOOD
            if name not in ("projection_bias", "hidden_state_zero_point")
        ),
        (NO_INPUT_GATE, "cell_to_input_weights"),
        (NO_INPUT_GATE | {"cell_to_input_weights": None}, "input_layer_norm_weights"),
        ({"projection_weights": None, "projection_bias": None}, "output_state_in"),
        (changed("cell_state_in", scale=0.001), "cell_state_in.scale"),
        (changed("cell_state_in", scale=2**-8), "cell_state_in.scale"),
        (changed("cell_state_in", zero_point=1), "cell_state_in.zero_point"),
        (changed("cell_state_in", np.zeros((2, 6), np.int8)), "cell_state_in.dtype"),
        (changed("cell_state_in", np.zeros((1, 6), np.int16)), "cell_state_in"),
        ({"cell_state_in": {"scal": 2**-11}}, "cell_state_in.scal"),
        ({"output_state_in": {"zero_point": 3}}, "output_state_in.scale"),
        (changed("input", np.zeros(5, np.int8)), "input"),
        (changed("input", np.zeros((2, 7), np.int8)), "input_to_forget_weights"),
        ({"input": np.zeros((2, 5))}, "input.dtype"),
        ({"input": np.full((2, 5), np.nan), "input_scale": 0.1}, "input"),
        (changed("input", scale=None, zero_point=5) | {"input_scale": 0.5}, "input.zero_point"),
        ({"input_zero_point": 3}, "input_scale"),
        (changed("input_to_cell_weights", np.zeros((5, 6), np.int8)), "input_to_cell_weights"),
        (changed("input_to_cell_weights", zero_point=1), "input_to_cell_weights.zero_point"),
        (changed("input_to_cell_weights", scale=[1] * 5, axis=1), "input_to_cell_weights.axis"),
        (changed("input_to_cell_weights", scale=1e12), "input_to_cell_weights.scale"),
        (changed("cell_layer_norm_weights", scale=1e9), "cell_layer_norm_weights.scale"),
        (changed("cell_gate_bias", scale=0.5), "cell_gate_bias.scale"),
        ({"cell_gate_bias": np.zeros(6, np.float32)}, "cell_gate_bias.dtype"),
        ({"cell_gate_bias": [100.0] * 6}, "cell_gate_bias.dtype"),
        ({"cell_intermediate_scale": 0}, "cell_intermediate_scale"),
        ({"hidden_state_scale": 1e-30}, "hidden_state_scale"),
        ({"hidden_state_zero_point": 128}, "hidden_state_zero_point"),
        ({"cell_clip": -1}, "cell_clip"),
        ({"projection_clip": 1e-9}, "projection_clip"),
        ({"weights": [[1]]}, "weights"),
        ({"cifg": True}, "cifg"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_fields_get_a_422_that_names_them(server, changes, field):
    with pytest.raises(GemmserveError) as refusal:
        server.client.qlstm(**GOOD | changes)
    assert refusal.value.field == field
    assert refusal.value.code in ("invalid", "missing_field", "unknown_field")


def test_sums_that_could_overflow_are_refused(engine):
    long = {"input": TensorInfo((2, 200_000), "int8", 0.1)}
    long |= {k: TensorInfo((6, 200_000), "int8", 1e-4) for k in GOOD if k.startswith("input_to")}
    with pytest.raises(GemmserveError, match="could overflow"):
        engine.validate("qlstm", **GOOD | long)


@pytest.mark.parametrize(
    ("group", "field", "words"),
    [
        (np.ones((2, 2)), "weights", "stored group"),
        ({"projection_weight": np.ones((2, 2))}, "weights", "did you mean projection_weights"),
        ({"weight_ih_l0": np.ones((4, 2))}, "weights", "convert_lstm"),
        ({"cell_clip": np.ones(2)}, "cell_clip", "one number"),
        (changed("cell_state_in", scale=2**-15), "cell_state_in.scale", "as the model expects"),
    ],
)
def test_bad_groups_are_explained(engine, group, field, words):
    engine.weights.put("bad-lstm", group)
    with pytest.raises(GemmserveError, match=words) as refusal:
        engine.qlstm(**GOOD, weights="bad-lstm")
    assert refusal.value.field == field


@pytest.mark.parametrize("sent", STATES)
def test_one_state_without_the_other_is_refused(engine, sent):
    [other] = set(STATES) - {sent}
    engine.weights.put("paired", {k: v for k, v in GOOD.items() if k != "input"})
    run = partial(engine.qlstm, GOOD["input"], weights="paired", **{sent: GOOD[sent]})
    with refused(other, "both", "missing_field"):
        run()
    zeros = np.full_like(GOOD[other].data, GOOD[other].zero_point)
    for without_data in ({}, TensorInfo(zeros.shape, zeros.dtype)):
        assert_same(run(**{other: without_data}), run(**{other: zeros}))


def test_input_of_another_quantization_is_converted(engine):
    x, model = GOOD["input"], {"input_scale": 0.03, "input_zero_point": 9}
    fields = small(Variant(layer_norm=True)) | model
    expected = engine.qlstm(**fields | {"input": x.dequantize()})
    assert_same(engine.qlstm(**fields | {"input": x}), expected)


@pytest.mark.parametrize("floats", [False, True])
def test_blocks_of_steps_give_what_one_does(each_engine, reference, monkeypatch, floats):
    fields = small(steps=11)
    if floats:
        x = fields["input"]
        fields |= {"input": x.dequantize(), "input_scale": x.scale}
    expected = reference.qlstm(**fields)
    monkeypatch.setattr(layer, "_GATE_INPUTS_AT_ONCE", 300)
    assert_same(each_engine.qlstm(**fields), expected)


def test_the_gates_of_all_steps_need_not_fit_in_memory(engine):
    fields = small(steps=20_000)  # whose gates' inputs take 1.8 MiB
    with Engine(devices="cpu", threads=1, max_scratch_size="512KiB") as tight:
        assert_same(tight.qlstm(**fields), engine.qlstm(**fields))
