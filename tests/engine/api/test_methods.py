"""The Python methods follow from the operators' fields."""

import asyncio
import inspect
import subprocess
import sys
import typing

import pytest

from gemmserve import Engine, GemmserveError
from gemmserve.engine.api import stub
from gemmserve.engine.api.methods import AsyncOperatorMethods
from gemmserve.engine.api.operators import RUNNABLE


def test_the_stub_is_current():
    assert stub.PATH.read_text() == stub.stub_text(), "run python -m gemmserve.engine.api.stub"


@pytest.mark.parametrize("name", RUNNABLE)
def test_every_field_is_a_typed_parameter(name):
    method, fields = getattr(Engine, name), RUNNABLE[name].model_fields.keys()
    assert inspect.signature(method).parameters.keys() == {"self", *fields}
    assert typing.get_type_hints(method).keys() == {"return", *fields}
    assert method.__name__ == name and "device: `auto`" in method.__doc__


def test_signatures_show_positions_and_defaults():
    def positional(name):
        parameters = list(inspect.signature(getattr(Engine, name)).parameters.values())[1:]
        return " ".join(one.name for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD)

    names = ("gemm", "conv", "concat", "qlstm", "reduce", "requantize", "infer")
    expected = ["a b", "input weights", "inputs", "input", "input axis", "input", "model inputs"]
    assert [positional(name) for name in names] == expected
    strides = inspect.signature(Engine.conv).parameters["strides"]
    assert (strides.default, strides.annotation) == ((1, 1), "int | Sequence[int]")


def test_wrong_arguments_are_named(engine):
    with pytest.raises(TypeError, match="only a and b"):
        engine.gemm([[1]], [[2]], [[3]])
    with pytest.raises(TypeError, match="multiple values"):
        engine.gemm([[1]], [[2]], a=[[3]])
    with pytest.raises(GemmserveError, match="top_k") as caught:
        engine.gemm([[1]], [[2]], topk=1)
    assert (caught.value.code, caught.value.field) == ("unknown_field", "topk")


def test_coroutines_give_what_the_methods_do(engine):
    class Awaited(AsyncOperatorMethods):
        async def _run(self, operator, fields):
            return engine._run(operator, fields)

        async def _validate(self, operator, fields):
            return engine._validate(operator, fields)

    assert asyncio.run(Awaited().gemm([[3]], b=[[2]])).data.tolist() == [[6]]
    assert asyncio.run(Awaited().gemm([[3]], [[2, 4]], top_k=1))["indices"].data.tolist() == [[1]]
    assert asyncio.run(Awaited().validate("gemm", a=[[3]], b=[[2, 4]])).shape == (1, 2)


def test_a_client_loads_no_kernels():
    heavy = "{'gemmserve.kernels.cpu', 'pyopencl', 'onnx', 'fastapi'}"
    code = f"import sys; from gemmserve import Client; print(*{heavy} & sys.modules.keys())"
    assert not subprocess.check_output([sys.executable, "-c", code]).split()
