"""Every public name is a promise, and public.txt records them.

A line may be added there, but never removed or changed. To write the file anew:
python -m tests.test_public > tests/public.txt
"""

import dataclasses
import inspect
import re
import tempfile
from pathlib import Path
from typing import Unpack, get_args, get_origin, get_type_hints

import typer

import gemmserve
from gemmserve.engine.api.models import StepInfo
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.service.cli import app as command_line
from gemmserve.service.http.errors import STATUS
from tests.serving import serving


def parameters(name, function):
    """One line each, so that a new keyword leaves the old lines alone."""
    yield name
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.kind == parameter.VAR_KEYWORD:
            hint = get_type_hints(function.__init__ if inspect.isclass(function) else function)
            if get_origin(hint[parameter.name]) is Unpack:
                [keywords] = get_args(hint[parameter.name])
                yield from (f"{name}(*, {keyword})" for keyword in get_type_hints(keywords))
        else:
            place = "*" if parameter.kind == parameter.KEYWORD_ONLY else index
            yield f"{name}({place}, {parameter.name}{default})"


def members(name, value):
    """`AsyncClient` is left to test_clients.py, which holds it to the methods of `Client`."""
    for member in (member for member in dir(value) if not member.startswith("_")):
        if isinstance(value, Exception) and hasattr(Exception, member):
            continue
        found = getattr(value, member)
        if inspect.ismethod(found):
            yield from parameters(f"{name}.{member}", found)
        elif member in ("weights", "models"):
            yield from members(f"{name}.{member}", found)
        else:
            yield f"{name}.{member}"


def python_names():
    info = gemmserve.TensorInfo((1, 1))
    with gemmserve.Engine(devices="cpu", threads=1) as engine:
        instances = [engine, engine.configure("gemm", a=info, b=info), info, gemmserve.Tensor([1])]
        instances += [gemmserve.Client(), gemmserve.GemmserveError("")]
        for instance in instances:
            yield from members(type(instance).__name__, instance)
    within_model_info = {"TensorSpec": TensorSpec, "StepInfo": StepInfo}
    exported = {name: getattr(gemmserve, name) for name in gemmserve.__all__}
    for name, value in (exported | within_model_info).items():
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        elif value is not gemmserve.Function:  # only an engine makes one
            yield from parameters(name, value)


def flags():
    for name, command in typer.main.get_command(command_line).commands.items():
        yield f"gemmserve {name}"
        yield from (f"gemmserve {name} {flag}" for one in command.params for flag in one.opts)


def http():
    with tempfile.TemporaryDirectory() as store, serving(store, threads=1) as served:
        document, metrics = served.http.get("/openapi.json").json(), served.http.get("/metrics")
        answer = served.http.post("/gemm", json={"a": [[1]], "b": [[1]]})
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            yield f"{method.upper()} {path}"
            for one in route.get("parameters", ()):
                if one["in"] == "query":
                    yield f"{method.upper()} {path}?{one['name']}"
    for name, schema in document["components"]["schemas"].items():
        yield from (f"field {name}.{field}" for field in schema.get("properties", ()))
    yield from (f"error {code} {status}" for code, status in STATUS.items())
    yield from (f"metric {name}" for name in re.findall(r"# TYPE (gemmserve_\w+)", metrics.text))
    yield from (f"header {name}" for name in answer.headers if re.match("gemm|server-|x-", name))


def surface():
    return {*python_names(), *flags(), *http()}


def test_the_public_surface_is_the_recorded_one():
    recorded, found = (
        set(Path(__file__).with_name("public.txt").read_text().splitlines()),
        surface(),
    )
    assert not recorded - found, "these were promised, and must keep working"
    assert not found - recorded, "record these in public.txt, if they are meant to be public"


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
