"""Well-formed .tflite files that make no sense. Damaged bytes seldom get that far."""

from collections import Counter

import numpy as np
import pytest

from gemmserve.engine.importers.tflite.operators import OPERATORS
from tests.engine.importers.tflite.cases import CASES
from tests.engine.importers.tflite.files import File
from tests.fuzz.subject import Request, subject
from tests.kernels.cases.draw import SCALE

_NUMBERS = (-(2**31), -5, -1, 0, 1, 2, 3, 9, 65536, 2**31 - 1)
_SCALES = (0, -1, 1e-42, 2e-38, 1e-12, 3e9, 3e38, np.nan, [0.5, 2], [1e-30, 1, 3e38], [])
_TYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool")


def spoil(f):
    place = f.rng.integers(len(f.operators))
    (_, inputs, outputs, intermediates, options), tensor = f.operators[place], f.pick(*f.tensors)
    match f.rng.integers(9):
        case 0 if inputs:
            inputs[f.rng.integers(len(inputs))] = f.rng.integers(-1, len(f.tensors))
        case 1:
            inputs[f.rng.integers(len(inputs) + 1) :] = f.pick([], [-1], [0], [0, 0])
        case 2:
            f.operators[place] = f.pick(*OPERATORS), inputs, outputs, intermediates, {}
        case 3 if numeric := [key for key, one in options.items() if type(one) in (int, float)]:
            name = f.pick(*numeric)
            is_byte = name.endswith(("Padding", "Function", "Mode", "Type"))
            numbers = range(6) if is_byte else _NUMBERS
            options[name] = f.pick(*(numbers if type(options[name]) is int else _SCALES[:8]))
        case 4:
            tensor |= {
                "scale": f.pick(*_SCALES),
                "zero": f.pick(0, 0, 127, 300),
                "axis": f.pick(-9, 0, 3),
            }
        case 5:
            tensor["dtype"] = dtype = f.pick(*_TYPES)
            if "data" in tensor:
                tensor["data"] = f.values(tensor["shape"], dtype)
        case 6:
            lengths = [f.pick(0, 1, 1, 2, 3, 4, 4) for _ in range(f.rng.integers(9))]
            tensor["shape"] = f.pick(lengths, np.ravel(tensor["shape"])[:-1].tolist())
            if "data" in tensor:
                tensor["data"] = np.resize(tensor["data"], tensor["shape"])
        case 7:
            tensor["signature"] = [f.pick(-1, length) for length in np.ravel(tensor["shape"])]
        case _ if whole := [one for one in f.tensors if "data" in one and one["dtype"] == "int32"]:
            if (data := f.pick(*whole)["data"]).size:
                data.flat[f.rng.integers(data.size)] = f.pick(*_NUMBERS)


@pytest.mark.parametrize("batch", range(max(round(SCALE), 1)))
def test_no_nonsense_is_a_fault(batch):
    statuses = Counter()
    with subject([], threads=1) as app:
        for number, kind in enumerate(OPERATORS):
            f = File([batch, number])
            CASES[kind](f, kind, f.pick(*OPERATORS[kind].types))
            for _ in range(f.pick(1, 1, 2, 3)):
                spoil(f)
            try:
                statuses[app.attempt(Request("PUT /models/x", {}, f.save()))[0]] += 1
            except AssertionError as error:
                error.add_note(f"{f.operators} {f.tensors}")
                raise
    assert min(statuses[200], statuses[422]) > 10
