"""A converted LSTM follows its float original."""

import numpy as np
import pytest

from gemmserve import GemmserveError, Tensor, convert_lstm
from tests.engine.expected import refused

FEATURES, CELLS = 7, 24
SEQUENCES = np.random.default_rng(1).normal(0.5, 1, (60, 8, FEATURES))


def state_dict(outputs=None, bias=True):
    shapes = {"weight_ih": (4 * CELLS, FEATURES), "weight_hh": (4 * CELLS, outputs or CELLS)}
    if bias:
        shapes |= {"bias_ih": 4 * CELLS, "bias_hh": 4 * CELLS}
    if outputs:
        shapes["weight_hr"] = outputs, CELLS
    rng = np.random.default_rng(0)
    return {f"{name}_l0": rng.uniform(-0.3, 0.3, shape) for name, shape in shapes.items()}


def float_lstm(weights, x):
    """As the documentation of torch.nn.LSTM has it."""
    h, c, outputs = np.zeros((x.shape[1], weights["weight_hh_l0"].shape[1])), 0, []
    for row in x:
        z = row @ weights["weight_ih_l0"].T + h @ weights["weight_hh_l0"].T
        i, f, g, o = np.split(z + weights.get("bias_ih_l0", 0) + weights.get("bias_hh_l0", 0), 4, 1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o)) @ weights.get("weight_hr_l0", np.eye(CELLS)).T
        outputs.append(h)
    return np.array(outputs)


def relative_error(api, weights, expected):
    api.weights.put("converted", convert_lstm(weights, SEQUENCES[:, 2:]))
    y = api.qlstm(SEQUENCES[:, :2], weights="converted")["output"]
    return np.linalg.norm(y.dequantize() - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("options", [{}, {"outputs": 10}, {"bias": False}], ids=str)
def test_unseen_input_is_followed_within_three_percent(api, options):
    weights = state_dict(**options)
    assert relative_error(api, weights, float_lstm(weights, SEQUENCES[:, :2])) < 0.03


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("outputs", [0, 10])
def test_pytorch_names_and_gate_order(engine, outputs):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(FEATURES, CELLS, proj_size=outputs)
    model = torch.nn.ModuleDict({"rnn": lstm, "head": torch.nn.Linear(3, 2)})
    expected = lstm(torch.tensor(SEQUENCES[:, :2]).float())[0].detach().numpy()
    assert relative_error(engine, model.state_dict(), expected) < 0.03


def test_a_bias_fits_beside_zero_weights(engine):
    weights = state_dict()
    weights["weight_ih_l0"][:CELLS] = 0
    assert relative_error(engine, weights, float_lstm(weights, SEQUENCES[:, :2])) < 0.03


def test_a_list_of_sequences_calibrates_as_a_batch_does(engine):
    groups = [convert_lstm(state_dict(), x) for x in (SEQUENCES, list(SEQUENCES.swapaxes(0, 1)))]
    assert engine.weights.put("batched", groups[0]) == engine.weights.put("listed", groups[1])


@pytest.mark.parametrize(
    ("changes", "calibration", "field"),
    [
        ({"weight_ih_l0": None}, SEQUENCES, "weights"),
        ({"weight_ih_l1": np.ones((4, 4))}, SEQUENCES, "weights"),
        ({"weight_hh_l0": None}, SEQUENCES, "weight_hh_l0"),
        ({"weight_hh_l0": np.ones((CELLS, 4 * CELLS))}, SEQUENCES, "weight_hh_l0"),
        ({"weight_ih_l0": np.ones((7, 7))}, SEQUENCES, "weight_ih_l0"),
        ({"bias_hh_l0": np.full(4 * CELLS, np.nan)}, SEQUENCES, "bias_hh_l0"),
        (
            {"weight_ih_l0": np.ones((24, 4)), "weight_hh_l0": np.ones((24, 8))},
            SEQUENCES,
            "weights",
        ),
        ({}, [], "calibration"),
        ({}, SEQUENCES[:, 0], "calibration"),
        ({}, SEQUENCES[..., 1:], "calibration"),
        ({}, SEQUENCES * np.inf, "calibration"),
    ],
)
def test_bad_input_is_named(changes, calibration, field):
    weights = {key: value for key, value in (state_dict() | changes).items() if value is not None}
    with pytest.raises(GemmserveError) as refusal:
        convert_lstm(weights, calibration)
    assert refusal.value.field == field


def test_a_module_in_place_of_its_state_dict_is_named():
    with pytest.raises(GemmserveError, match="pass the state_dict"):
        convert_lstm(object(), SEQUENCES)


def test_input_of_another_width_is_blamed_and_not_the_stored_weights(engine):
    engine.weights.put("narrow", convert_lstm(state_dict(), SEQUENCES))
    with pytest.raises(GemmserveError, match=r"6 features.* 7"):
        engine.qlstm(SEQUENCES[..., 1:], weights="narrow")


def test_quantized_weights_count_by_their_real_values(engine):
    levels = {key: np.rint(w / 0.0025).astype(np.int8) for key, w in state_dict().items()}
    weights = {key: Tensor(q, 0.0025) for key, q in levels.items()}
    assert relative_error(engine, weights, float_lstm(state_dict(), SEQUENCES[:, :2])) < 0.03
    with refused("weight_ih_l0", "scale"):
        convert_lstm(levels, SEQUENCES)
    with refused("calibration", "scale"):
        convert_lstm(weights, SEQUENCES.astype(np.int8))


@pytest.mark.parametrize("calibrated_on", ["output", "list", "floats"])
def test_stacked_layers_chain_in_int8(api, calibrated_on):
    first = state_dict()
    second = first | {"weight_ih_l0": first["weight_hh_l0"][::-1]}
    api.weights.put("first", convert_lstm(first, SEQUENCES))
    hidden = api.qlstm(SEQUENCES, weights="first")["output"]
    calibration = {"output": hidden, "list": [hidden], "floats": float_lstm(first, SEQUENCES) * 1.1}
    group = convert_lstm(second, calibration[calibrated_on])
    assert (group["input_scale"].data == hidden.scale) == (calibrated_on != "floats")
    api.weights.put("second", group)
    y = api.qlstm(hidden, weights="second")["output"].dequantize()
    expected = float_lstm(second, float_lstm(first, SEQUENCES))
    assert np.linalg.norm(y - expected) / np.linalg.norm(expected) < 0.03
