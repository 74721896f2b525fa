import sys

import pytest

from gemmserve.service.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command here, and returns what it printed or the message that it failed with."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gemmserve", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or capsys.readouterr().out

    return run
