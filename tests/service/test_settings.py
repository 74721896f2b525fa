"""What a server makes of its environment."""

import pytest

from gemmserve import GemmserveError
from gemmserve.engine.settings import MIB
from gemmserve.service.settings import ServerSettings, check_variables


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("GEMMSERVE_APIKEY", "GEMMSERVE_API_KEY"),
        ("GEMMSERVE_TOKEN", "GEMMSERVE_API_KEY"),
        ("gemmserve_api_key", "GEMMSERVE_API_KEY"),
        ("GEMMSERVE_THREAD", "GEMMSERVE_THREADS"),
        ("GEMMSERVE_MAX_QUEU", "GEMMSERVE_MAX_QUEUE"),
    ],
)
def test_a_misspelt_variable_stops_the_start(monkeypatch, variable, meant):
    monkeypatch.setenv(variable, "private")
    with pytest.raises(GemmserveError, match=f"did you mean {meant}") as caught:
        check_variables()
    assert caught.value.field == variable and "private" not in str(caught.value)


def test_other_variables_are_only_named(monkeypatch, caplog):
    monkeypatch.setenv("GEMMSERVE_COLOUR", "blue")
    monkeypatch.setenv("GEMMSERVE_THREADS", "2")
    for name in ("SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_8000_TCP_ADDR"):  # Kubernetes sets them
        monkeypatch.setenv(f"GEMMSERVE_{name}", "1")
    check_variables()
    assert [record.variable for record in caplog.records] == ["GEMMSERVE_COLOUR"]


def test_the_budgets_fit_a_small_container(monkeypatch):
    monkeypatch.setattr("gemmserve.engine.settings.memory_limit", lambda: 512 * MIB)
    settings = ServerSettings()
    total = settings.max_in_flight_size + settings.max_scratch_size + settings.memory_budget
    assert 128 * MIB < total <= 256 * MIB


@pytest.mark.parametrize(("memory", "images"), [(512, 8), (2048, 64), (16384, 64)])
def test_a_grpc_message_may_hold_a_usual_batch(monkeypatch, memory, images):
    monkeypatch.setattr("gemmserve.engine.settings.memory_limit", lambda: memory * MIB)
    assert images * 3 * 224 * 224 * 4 < ServerSettings().grpc_limit <= 64 * MIB
