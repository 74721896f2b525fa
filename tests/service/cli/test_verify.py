"""`gemmserve verify`, and the digests that it knows.

After adding a case, write them again with `python -m tests.service.cli.test_verify`. A digest that
is already there never changes.
"""

import json

from typer.testing import CliRunner

from gemmserve.engine.api.verify import digests
from gemmserve.kernels.cpu import available_isas
from gemmserve.kernels.reference import ReferenceBackend
from gemmserve.service.cli import app
from tests.serving import BorrowedDevice, engine_with


def of_the_reference():
    with engine_with(BorrowedDevice(ReferenceBackend())) as engine:
        return dict(digests.digests(engine, "auto"))


def test_the_known_digests_are_those_of_the_reference():
    assert list(json.loads(digests.KNOWN.read_text()).items()) == list(of_the_reference().items())


def test_every_backend_gives_the_known_digests(each_engine):
    assert digests.differences(each_engine, "auto")[1] == []


def test_it_reports_every_instruction_set(monkeypatch):
    monkeypatch.setattr(digests, "differences", lambda runner, device: (3, []))
    result = CliRunner().invoke(app, ["verify"])
    assert result.exit_code == 0, result.output
    assert [line.split()[1] for line in result.output.splitlines() if line.startswith("cpu")] == [
        *available_isas()
    ]


def test_a_server_passes_and_is_left_as_it_was(server):
    before = server.client.models.list()
    result = CliRunner().invoke(app, ["verify", "--url", server.url])
    assert result.exit_code == 0, result.output
    assert server.client.models.list() == before


def test_a_difference_fails_and_its_first_step_is_named(server, monkeypatch, tmp_path):
    known = json.loads(digests.KNOWN.read_text())
    known["int8 cnn: depthwise"] = known["int8 cnn: softmax"] = "0"
    (path := tmp_path / "known.json").write_text(json.dumps(known))
    monkeypatch.setattr(digests, "KNOWN", path)
    result = CliRunner().invoke(app, ["verify", "--url", server.url])
    assert result.exit_code == 1
    assert "int8 cnn: depthwise" in result.output


if __name__ == "__main__":
    digests.KNOWN.write_text(json.dumps(of_the_reference(), indent=1, ensure_ascii=False) + "\n")
