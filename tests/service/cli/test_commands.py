import json
import re
import signal
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from gemmserve.__main__ import main as entry_point
from gemmserve.service.cli import bench
from gemmserve.service.cli.push import push
from gemmserve.service.settings import read_settings
from tests.engine.importers.networks import float_model
from tests.engine.importers.tflite.test_files import classifier
from tests.image_models import onnx_classifier
from tests.serving import server_process


def test_gemm_on_files(run):
    a, b, c = np.arange(6.0).reshape(2, 3), np.arange(12, dtype=">f4").reshape(4, 3).T, np.ones(4)
    for name, array in zip("abc", (a, b, c), strict=True):
        np.save(name, array)
    assert run("gemm", "a.npy", "b.npy", "c.npy", "--alpha", 2, "--beta", -1, "-o", "out") == ""
    assert_array_equal(np.load("out"), np.float32(2 * a @ b - c), strict=True)
    assert "[[ 5. 14.]" in run("gemm", "a.npy", "a.npy", "--transpose-b")
    assert "set --transpose-b?" in run("gemm", "a.npy", "a.npy")
    assert run("gemm", "a.npy", "absent.npy") == "gemmserve: absent.npy: No such file or directory"
    assert "use -o product.npy" in run("gemm", "a.npy", "b.npy", "product.npy")


def test_gemm_on_files_of_integers(run):
    np.save("wide", [[3, -4]])
    np.save("narrow", np.int8([[5], [6]]))
    np.save("huge", [[2**24 + 1]])
    assert run("gemm", "wide.npy", "narrow.npy") == "[[-9.]]\n"
    assert run("gemm", "narrow.npy", "narrow.npy", "--transpose-a") == "[[61]]\n"
    assert "would round" in run("gemm", "huge.npy", "huge.npy")


def test_push(run, server):
    np.save("w", np.float32([[127, 0], [0, 254]]))
    digest = run("push", "pushed", "w.npy", "--url", server.url, "--quantize", "int8", "--axis", 1)
    stored = server.client.weights.describe("pushed")
    assert (digest, stored.contents.scale.tolist()) == (f"{stored.digest}\n", [1, 2])
    assert "not a valid name" in run("push", "a/b", "w.npy", "--url", server.url)


def test_push_a_model(run, server):
    model = onnx.load_from_string(float_model("resnet"))
    onnx.save(model, "net.ONNX", "protobuf", save_as_external_data=True, location="weights")
    digest = run("push", "pushed", "net.ONNX", "--url", server.url)
    assert digest == f"{server.client.models.describe('pushed').digest}\n"
    assert "--precision" in run(
        "push", "pushed", "net.ONNX", "--url", server.url, "--quantize", "int8"
    )


def test_push_a_model_that_was_downloaded(run, server, tmp_path):
    digest = server.client.models.put("seeing", onnx_classifier(), mean=0, std=1)
    (tmp_path / "copy.safetensors").write_bytes(server.client.models.get("seeing"))
    run("push", "copy", "copy.safetensors", "--url", server.url)
    assert server.client.models.describe("copy").digest == digest
    save_file({"format": np.uint8([255, 1])}, "group.safetensors")
    digest = run("push", "group", "group.safetensors", "--url", server.url)
    assert digest == f"{server.client.weights.describe('group').digest}\n"


def test_push_a_tflite_file(run, server, tmp_path):
    (tmp_path / "net.TFLITE").write_bytes(data := classifier().save())
    run("push", "pushed-lite", tmp_path / "net.TFLITE", "--url", server.url)
    assert server.client.models.get("pushed-lite") == data
    assert "scale 0.5, zero point -128" in run("describe", "pushed-lite", "--url", server.url)


def test_devices(run, server):
    assert run("devices", "--devices", "cpu").startswith("cpu ")
    assert "--devices" in run("devices", "--url", server.url)
    assert json.loads(run("devices", "--json", "--url", server.url))["devices"][0]["threads"] == 2


def test_devices_follows_the_variables_that_a_server_would(run, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSERVE_STORE", str(tmp_path / "untouched"))
    monkeypatch.setenv("GEMMSERVE_MEMORY_BUDGET", "1MB")
    monkeypatch.setenv("GEMMSERVE_DEVICES", "cpu")
    assert json.loads(run("devices", "--json"))["devices"][0]["pool"]["budget"] == 10**6
    assert not (tmp_path / "untouched").exists()
    monkeypatch.setenv("GEMMSERVE_OPENCL_PATH", "abacus")
    assert "is abacus; use one of wgmma" in run("devices")


def test_flags_overrule_variables(monkeypatch):
    monkeypatch.setenv("GEMMSERVE_MEMORY_BUDGET", "1.5 GiB")
    monkeypatch.setenv("GEMMSERVE_THREADS", "3")
    settings = read_settings(threads="5", devices="OpenCL, CPU", port=None)
    assert (settings.memory_budget, settings.threads) == (3 << 29, 5)
    assert (settings.devices, settings.host, settings.port) == ("cpu,opencl", "127.0.0.1", 8000)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--threads=0", "--threads must be greater"),
        ("--memory-budget=lots", "--memory-budget could not parse"),
        ("--devices=gpu", "cpu,opencl"),
        ("--cpu-isa=mmx", "portable"),
        ("--api-key-file=absent", "cannot be read"),
        ("--store=gs://bucket", "a folder"),
    ],
)
def test_bad_settings_are_explained(run, tmp_path, monkeypatch, flag, words):
    monkeypatch.setattr("gemmserve.service.server.configure_logging", lambda: None)
    assert words in run("serve", "--port=0", f"--store={tmp_path}", flag)


def test_a_real_server(tmp_path):
    with server_process(
        tmp_path / "store", "--cpu-isa=portable", env={"GEMMSERVE_THREADS": "3"}
    ) as served:
        response = served.http.post("/gemm", json={"a": [[1, 2]], "b": [[3], [4]]})
        assert "portable" in response.headers["gemmserve-kernel"]
        assert served.client.devices()["devices"][0]["threads"] == 3
        port = served.url.rpartition(":")[2]
        command = [
            sys.executable,
            "-m",
            "gemmserve",
            "serve",
            "--port",
            port,
            "--store",
            tmp_path / "other",
        ]
        second = subprocess.run(command, capture_output=True, text=True)
        assert "choose another --host or --port" in second.stderr
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(30) == 0


def test_bench_prints_a_table_or_json(run, monkeypatch):
    monkeypatch.setattr(bench, "_CASES", bench._CASES[4:6])
    command = "bench", "--devices=cpu", "--threads=1", "--seconds=0"
    table, results = run(*command), json.loads(run(*command, "--json"))["results"]
    assert [row["dtype"] for row in results] == ["int8", "int8", "float32", "float32"]
    for row, line in zip(results, table.splitlines()[-4:], strict=True):
        assert row["case"] in line and line.endswith(row["kernel"])
    assert results[0]["gigaops"] * results[0]["microseconds"] * 1e3 == pytest.approx(2 * 64**3)


def test_an_upload_shows_progress_on_a_terminal_only(server, tmp_path, monkeypatch, capsys):
    np.save(file := tmp_path / "w.npy", np.ones(250_000, np.float32))
    for terminal in "01":
        monkeypatch.setenv("TTY_COMPATIBLE", terminal)
        monkeypatch.setenv("TERM", "xterm")
        push("shown", file, server.url)
        drawn = capsys.readouterr().err
        assert "1.0/1.0 MB" in drawn and "storing it" in drawn if terminal == "1" else not drawn


def test_help_cuts_no_summary_short(run):
    assert "..." not in run("--help").partition("Commands:")[2]


def test_help_shows_the_defaults(run):
    assert re.search(r"--max-upload-size SIZE[^[]*\[default:\s+4GiB]", run("serve", "-h"))


def test_no_flag_shows_a_python_type(run):
    commands = re.findall(r"^  (\w+)  ", run("-h").partition("Commands:")[2], re.MULTILINE)
    assert "verify" in commands
    assert [name for name in commands if "<" in run(name, "-h").partition("Options:")[2]] == []


def test_an_interrupted_start_prints_no_traceback(monkeypatch):
    monkeypatch.setattr("gemmserve.service.cli.main", Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr("gc.set_threshold", Mock())
    with pytest.raises(SystemExit, match="130"):
        entry_point()
