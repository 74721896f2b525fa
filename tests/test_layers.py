"""Imports point one way, and each folder keeps to the libraries of its job."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PRODUCT = ("kernels", "engine", "service")

# All that each folder holds, lowest first. A name imports only from those before it, and names
# that are joined by "|" do not import each other. The folder's own __init__.py may import any.
LAYERS = {
    "": "kernels engine service",
    "kernels": "host|buffers stage steps tensor_steps|transformer_steps "
    "program backend reference cpu opencl",
    "kernels/opencl": "source runtime planning tuning backend",
    "engine": "errors|settings tensors store compile ops graph text|images fidelity quantizer "
    "importers runtime api",
    "engine/graph": "refusals|budget view edges|operation graph operations "
    "passes|lowering trials model",
    "engine/graph/operations": "shared conversions elementwise movement layers "
    "transformers|fixed_point",
    "engine/importers": "options|bundles|download|manual formats saved "
    "onnx|tflite|hub image_options|calibrated sources",
    "service": "logs|settings wire client|pipeline http grpc|app server|ray_serve cli",
}

OUTSIDE = ("tests", "benchmarks", "examples")
PEERS = ("torch", "transformers", "onnxruntime", "openvino", "ai_edge_litert")
SERVING = ("service/http", "service/app", "service/server", "service/ray_serve")
# In the product, only these places import each library.
HOMES = {
    **dict.fromkeys((*OUTSIDE, *PEERS), ()),
    **dict.fromkeys(("fastapi", "starlette", "uvicorn", "httptools"), SERVING),
    "grpc": ("service/grpc",),
    "typer": ("service/cli",),
    "pydantic": ("engine", "service"),
    "pyopencl": ("kernels/opencl",),
    "onnx": ("engine/importers/onnx",),
    "tflite": ("engine/importers/tflite",),
    "PIL": ("engine/images",),
    "obstore": ("engine/store",),
}


@cache
def imports(top):
    """What each file under a folder imports. All are paths from the root, without `.py`."""
    found = {}
    for path in (ROOT / top).rglob("*.py"):
        names = found[path.relative_to(ROOT).with_suffix("").as_posix()] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(located(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                hidden = node.level or (node.module == "gemmserve" and top in PRODUCT)
                assert not hidden, f"{path} hides a layer's name"
                names.update(located(f"{node.module}.{alias.name}") for alias in node.names)
    assert found
    return found


def located(name):
    """The file of ours that a dotted name comes from. A library's name stays whole."""
    whole = Path(*name.removeprefix("gemmserve.").split("."))
    for path in (whole, whole / "__init__", whole.parent, whole.parent / "__init__"):
        if any((ROOT / f"{path}.{suffix}").is_file() for suffix in ("py", "pyi")):
            return path.as_posix()
    return whole.as_posix()


@cache
def product():
    return {file: names for top in PRODUCT for file, names in imports(top).items()}


def within(name, folder):
    return f"{name}/".startswith(f"{folder}/")


@pytest.mark.parametrize("folder", LAYERS)
def test_a_layer_imports_only_those_below(folder):
    layers = enumerate(LAYERS[folder].split())
    heights = {Path(folder, name).as_posix(): n for n, layer in layers for name in layer.split("|")}

    def layer_of(name):
        return next((layer for layer in heights if within(name, layer)), None)

    inside = [file for file in product() if not folder or within(file, folder)]
    files = [file for file in inside if file != f"{folder}/__init__"]
    assert [file for file in files if not layer_of(file)] == [], "give these a place in LAYERS"
    assert {layer_of(file) for file in files} == heights.keys()
    wrong = [
        (file, name)
        for file in files
        for name in product()[file]
        if layer_of(name) not in (None, layer_of(file))
        and heights[layer_of(name)] >= heights[layer_of(file)]
    ]
    assert wrong == []


def test_no_files_import_each_other_in_a_circle():
    TopologicalSorter(product() | imports("benchmarks")).prepare()  # raises, and names the circle


@pytest.mark.parametrize("library", HOMES)
def test_a_library_stays_where_it_belongs(library):
    users = [file for file, names in product().items() if any(within(n, library) for n in names)]
    assert [file for file in users if not any(within(file, home) for home in HOMES[library])] == []


@pytest.mark.parametrize(
    ("folder", "other"),
    [
        ("tests", "benchmarks"),
        ("benchmarks", "tests"),
        ("examples", "tests"),
        ("service/client", "engine/runtime"),
        ("service/client", "engine/api/core"),
    ],
)
def test_these_stay_apart(folder, other):
    wrong = [
        file
        for file, names in imports(folder.partition("/")[0]).items()
        if within(file, folder) and any(within(name, other) for name in names)
    ]
    assert wrong == []
