"""Runs the snippets of a page as its reader would, in a new folder and on a new server."""

import re
import shlex
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import pytest
import typer

from gemmserve import Client
from gemmserve.service.cli import app as command_line
from gemmserve.service.pipeline.first_import import read_sources
from tests.serving import serving

ROOT = Path(__file__).resolve().parents[2]
COMMANDS = typer.main.get_command(command_line).commands
TESTED_APART = "tune", "verify"  # they are slow, and the tests of the command line run them


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def shell_commands(page):
    """Each command, with the answer that the next line states, if any."""
    text = "".join(snippets(page, "sh")).replace("\n  ", " ")
    return re.findall(r"^([^#\n].*)\n(?:# (\{.*))?", text, re.MULTILINE)


class Reader:
    def __init__(self, served, capsys, stack):
        self.served, self.client = served, served.client
        self._capsys, self._stack = capsys, stack

    def run_shell(self, page):
        """Runs the lines of `curl` and `gemmserve`, in order."""
        ours = [one for one in shell_commands(page) if one[0].startswith(("curl ", "gemmserve "))]
        assert ours
        for command, stated in ours:
            program, _, rest = self._here(command).partition(" ")
            if program == "curl":
                line = "curl -sS --noproxy '*' --fail-with-body " + rest
                assert stated in subprocess.check_output(line, shell=True, text=True)
            else:
                self._run_gemmserve(*shlex.split(rest, comments=True))

    def run_python(self, *pages, **names):
        """Checks that each `print` shows what its comment says, and returns the variables."""
        code = "".join(code for page in pages for code in snippets(page, "python"))
        self._capsys.readouterr()
        exec(self._here(code), names)
        if isinstance(names.get("client"), Client):
            self._stack.enter_context(closing(names["client"]))
        stated = re.findall(r"print\(.*\)  # (.*)", code)
        assert self._capsys.readouterr().out.splitlines() == stated
        return names

    def _here(self, text):
        text = text.replace("localhost:8000", self.served.url.removeprefix("http://"))
        return text.replace("localhost:50051", self.served.grpc or "")

    def _run_gemmserve(self, name, *arguments):
        if name in TESTED_APART:
            return
        if any(one.name == "url" and one.default for one in COMMANDS[name].params):
            arguments += ("--url", self.served.url)
        with patch("gemmserve.service.server.serve", self._serve):
            assert not command_line([name, *arguments], standalone_mode=False), (name, arguments)

    def _serve(self, settings):
        """The flags have been checked. The server that runs already takes their models."""
        for name, source in read_sources(settings.model).items():
            self.client.models.put(name, source)


@pytest.fixture
def reader(tmp_path, monkeypatch, capsys):
    """A folder with a hub id's name is read in its place, so tests make tiny models there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMMSERVE_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("GEMMSERVE_DEVICES", "cpu")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(tmp_path / "store", grpc_port=0) as served, ExitStack() as stack:
        yield Reader(served, capsys, stack)
