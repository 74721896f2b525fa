"""Files that are damaged, too costly, or could not be run exactly."""

import numpy as np
import pytest

from gemmserve import GemmserveError
from tests.engine.expected import refused
from tests.engine.importers.tflite import cases
from tests.engine.importers.tflite.files import File
from tests.engine.importers.tflite.test_files import classifier, stream


def test_every_node_at_fault_is_listed_and_the_name_keeps_its_model(engine):
    digest, f = engine.models.put("lite", classifier().save()), File()
    x, floats = f.input((1, 2, 2, 2), "int8"), f.input((1, 2), "float32")
    f.add("TFLite_Detection_PostProcess", [x])
    f.add("DIV", [x, x])
    f.add("ADD", [x, x], FusedActivationFunction=4)
    f.add("FULLY_CONNECTED", [floats, f.constant([[1, 2]], "int8", scale=1), -1])
    f.add("RELU", [f.input((2,), "int16", scale=1)])
    f.add("RESIZE_BILINEAR", [x, f.constant([300, 2])])
    f.add("RELU", [f.tensor("int4", (2,))])
    with pytest.raises(GemmserveError) as refusal:
        engine.models.put("lite", f.save())
    assert (refusal.value.code, refusal.value.field) == ("unsupported", "model")
    words = "Detection", "DIV", "fused", "representative", "int16", "reads past", "int4"
    assert [word for word in words if word not in str(refusal.value)] == []
    assert engine.models.describe("lite").digest == digest


def test_an_option_of_a_later_schema_is_refused(engine):
    f = File()
    x = f.input((2,), "float32")
    f.add("SOFTMAX", [x], table="UnpackOptions", Num=1, Axis=1)  # two fields, where it has one
    with refused("model", "newer", "unsupported"):
        engine.models.put("lite", f.save())


def test_peepholes_and_a_shared_state_are_refused(engine):
    f = stream()
    f.operators[0][1][10] = f.constant(np.ones(20), "int16", scale=1)
    with refused("model", "peepholes", "unsupported"):
        engine.models.put("lite", f.save())
    kind, inputs, outputs, intermediates, options = (f := stream()).operators[0]
    f.add(kind, inputs, f.like(outputs[0]), intermediates=intermediates, **options)
    with refused("model", "shares its state", "unsupported"):
        engine.models.put("lite", f.save())


@pytest.mark.parametrize("appended", [False, True])
def test_a_file_that_is_cut_short_anywhere_is_refused(engine, appended):
    data = classifier().save(appended)
    for length in range(8, len(data) - 16, 97):
        with refused("model"):
            engine.models.put("lite", data[:length])
    with refused("model", "cut short", "unreadable"):
        engine.models.put("lite", data[:-100])


@pytest.mark.parametrize("scale", [-1, 1e-42, np.inf, np.nan])
def test_a_scale_must_be_a_positive_normal_number(engine, scale):
    f = File()
    cases.arithmetic(f, "MUL", "int8")
    f.tensors[f.outputs[0]]["scale"] = scale
    with refused("model", "out of range", "invalid"):
        engine.models.put("lite", f.save())


def test_weights_must_fill_their_shape(engine):
    f = classifier()
    f.tensors[1]["shape"] = (2**20, 2**20, 3, 3)
    with refused("model", "damaged", "unreadable"):
        engine.models.put("lite", f.save())


def test_tensors_cannot_multiply_the_same_bytes(engine, monkeypatch):
    monkeypatch.setattr("gemmserve.engine.importers.tflite.file._SPARE_BYTES", 0)
    f = File()
    f.add("ADD_N", [f.input((1 << 14,), "float32"), f.constant(np.ones(1 << 14), "float32")])
    engine.models.put("lite", f.save())
    f.operators[0][1].extend(f.tensor("float32", (1 << 14,), buffer=1) for _ in range(20))
    with refused("model", "times the size", "too_large"):
        engine.models.put("lite", f.save())


def test_operands_are_counted_before_they_are_read(engine):
    f = File()
    f.add("ADD_N", [f.input((1,), "float32")] * 100_001)
    with refused("model", "operands", "too_large"):
        engine.models.put("lite", f.save())
