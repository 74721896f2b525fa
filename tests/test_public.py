"""What the manual of 0.1.0 shows keeps working. A name that goes needs a row in CHANGELOG.md."""

import inspect
import re
from operator import attrgetter

import pytest
import typer

import gemmserve
from gemmserve import AsyncClient, Client, Engine, Tensor, TensorInfo
from gemmserve.service.cli import app as command_line
from gemmserve.service.http.errors import STATUS
from gemmserve.service.settings import read_settings
from tests.fixtures import engine, server  # noqa: F401
from tests.sharing import scaling_model

STAGE = "bias output rounding activation activation_input multiplier shift device"
GATES = ("input", "forget", "cell", "output")
# Parameters that may be given by position, then those that need their names.
OPERATORS = {
    "gemm": ("a b", f"c alpha beta transpose_a transpose_b top_k {STAGE}"),
    "conv": ("input weights", f"layout weights_layout strides dilations pads groups {STAGE}"),
    "concat": ("inputs", "axis layout border output device"),
    "reduce": ("input axis", "multiplier device"),
    "requantize": ("input", STAGE),
    "qlstm": (
        "input",
        "weights input_scale input_zero_point output_state_in cell_state_in projection_weights "
        "projection_bias hidden_state_scale hidden_state_zero_point cell_clip projection_clip "
        "cell_to_input_weights cell_to_forget_weights cell_to_output_weights device "
        + " ".join(
            f"input_to_{gate}_weights recurrent_to_{gate}_weights {gate}_gate_bias "
            f"{gate}_layer_norm_weights {gate}_intermediate_scale"
            for gate in GATES
        ),
    ),
}
METHODS = {
    **OPERATORS,
    "infer": ("model inputs", "outputs allow_nan device"),
    "validate": ("operator", ""),
    "weights.put": ("name weights", "quantize axis"),
    "models.put": ("name model", ""),
    **{
        f"{store}.{method}": ("name", "")
        for store in ("weights", "models")
        for method in ("get", "describe", "delete")
    },
    **dict.fromkeys(["weights.list", "models.list", "devices", "close"], ("", "")),
}
CONSTRUCTORS = {
    "Client": ("url", "api_key timeout retries"),
    "AsyncClient": ("url", "api_key timeout retries"),
    "Tensor": ("data scale zero_point axis", "dtype"),
    "TensorInfo": ("shape dtype scale zero_point axis", ""),
    "convert_lstm": ("weights calibration", ""),
}
ENGINE_SETTINGS = """store store_refresh threads devices opencl_path cpu_isa max_batch max_queue
    max_wait max_output_size max_operations max_scratch_size memory_budget"""
SETTINGS = f"""{ENGINE_SETTINGS} host port preload api_key_file ssl_certfile ssl_keyfile
    ssl_ca_certs access_log shutdown_delay shutdown_timeout max_header_size max_request_size
    max_json_size max_upload_size max_in_flight_size stall_timeout"""
COMMANDS = {
    "serve": " ".join(f"--{name.replace('_', '-')}" for name in SETTINGS.split()),
    "push": "--url --scale --zero-point --axis --quantize",
    "gemm": "-o --alpha --beta --transpose-a --transpose-b --device",
    "devices": "--url --json",
    "bench": "--json",
    "tune": "",
}
ROUTES = {
    "GET": """/health /health/live /health/ready /devices /metrics /docs /weights /weights/w /models
        /models/m /v2 /v2/health/live /v2/health/ready /v2/models/m /v2/models/m/ready
        /v2/models/m/config /v2/models/m/stats /v2/models/m/versions/1""",
    "POST": "/models/m/infer /models/m/infer/validate /v2/repository/index /v2/models/m/infer "
    + " ".join(f"/{name} /{name}/validate" for name in OPERATORS),
    "PUT": "/weights/w /models/m",
    "DELETE": "/weights/w /models/m",
}
CODES = {
    400: "unreadable",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    406: "not_acceptable",
    408: "timeout",
    409: "digest_mismatch corrupt",
    413: "too_large",
    415: "unsupported_encoding",
    431: "header_too_large",
    500: "internal",
    503: "overloaded draining not_ready device_down out_of_memory replaced store_down",
    504: "deadline",
    507: "store_full",
}
METRICS = """requests_total request_seconds operations_total queue_depth device_up pool_bytes
    pool_lookups_total pool_evictions_total in_flight_bytes store_up"""


def assert_takes(function, by_position, by_name):
    parameters = inspect.signature(function).parameters
    positional = [name for name, one in parameters.items() if one.kind < one.VAR_POSITIONAL]
    assert positional[: len(by_position.split())] == by_position.split()
    assert set(by_name.split()) <= parameters.keys()


@pytest.mark.parametrize("name", METHODS)
def test_methods(engine, name):  # noqa: F811
    for api in (engine, Client(), AsyncClient()):
        assert_takes(attrgetter(name)(api), *METHODS[name])


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_constructors(name):
    assert_takes(getattr(gemmserve, name), *CONSTRUCTORS[name])


def test_attributes():
    info = TensorInfo((1, 1))
    with Engine(devices="cpu", threads=1) as local:
        local.weights.put("w", [[1]])
        local.models.put("m", scaling_model(2))
        function = local.configure("gemm", a=info, b="w")
        weights, model = local.weights.describe("w"), local.models.describe("m")
    for kind, value, names in [
        ("Tensor", Tensor([1]), "data scale zero_point axis dtype shape info dequantize"),
        ("TensorInfo", info, "shape dtype scale zero_point axis size nbytes"),
        ("Function", function, "run device kernel"),
        ("WeightsInfo", weights, "name digest contents"),
        ("ModelInfo", model, "inputs outputs batched steps"),
        ("GemmserveError", gemmserve.GemmserveError(""), "code field"),
    ]:
        assert isinstance(value, getattr(gemmserve, kind))
        assert set(names.split()) <= set(dir(value))
    assert {"step", "node", "kernel"} <= set(dir(model.steps[0]))


def test_settings_are_keywords_and_variables(monkeypatch):
    monkeypatch.setenv("GEMMSERVE_MAX_QUEUE", "7")
    settings = read_settings().model_dump()
    assert settings["max_queue"] == 7 and set(SETTINGS.split()) <= settings.keys()
    keywords = {name: settings[name] for name in ENGINE_SETTINGS.split()}
    Engine(**keywords | {"store": None, "devices": "cpu", "threads": 1}).close()


@pytest.mark.parametrize("name", COMMANDS)
def test_commands(name):
    command = typer.main.get_command(command_line).commands[name]
    assert set(COMMANDS[name].split()) <= {flag for one in command.params for flag in one.opts}


@pytest.mark.parametrize("method", ROUTES)
def test_routes(server, method):  # noqa: F811
    server.client.weights.put("w", [[1]])
    server.client.models.put("m", scaling_model(2))
    for path in ROUTES[method].split():
        # Those that need a body find none.
        assert server.http.request(method, path).status_code in (200, 400, 422), path


def test_headers_and_metrics(server):  # noqa: F811
    a = {"dtype": "int8", "data": [[1]], "scale": 1}
    sent = {"Accept": "application/x-npy", "X-Request-Id": "mine", "Gemmserve-Deadline": "30"}
    headers = server.http.post("/gemm", json={"a": a, "b": a}, headers=sent).headers
    assert headers["X-Request-Id"] == "mine"
    assert {"gemmserve-device", "gemmserve-kernel", "gemmserve-output", "server-timing"} <= {
        *headers
    }
    found = re.findall(r"# TYPE gemmserve_(\w+)", server.http.get("/metrics").text)
    assert set(METRICS.split()) <= set(found)


def test_codes():
    promised = {code: status for status, codes in CODES.items() for code in codes.split()}
    assert promised.items() <= STATUS.items()
