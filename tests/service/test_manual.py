"""The snippets of the README and the manual run, and print what their comments say."""

import re
import subprocess
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from gemmserve.service.reply import STATUS
from gemmserve.service.settings import ServerSettings

ROOT = Path(__file__).resolve().parents[2]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("snippet", snippets("docs/python.md", "python"), ids=lambda _: "")
def test_python_snippets(server, snippet, capsys):
    exec(snippet.replace("localhost:8000", server.url.removeprefix("http://")), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", snippet)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_curl_snippets(server, page):
    text = "".join(snippets(page, "sh")).replace("\n  ", " ")
    commands = re.findall(r"^curl (.*)\n(?:# (\{.*))?", text, re.MULTILINE)
    assert commands
    for arguments, stated in commands:
        command = "curl -sS --noproxy '*' --fail-with-body " + arguments
        command = command.replace("localhost:8000", server.url)
        printed = subprocess.check_output(command, shell=True, text=True)
        assert stated in printed


def test_every_setting_metric_and_error_is_described(server):
    page = (ROOT / "docs/operations.md").read_text()
    for name, field in ServerSettings.model_fields.items():
        flag = f"`--{name.replace('_', '-')}`"
        assert flag in page
        if name.startswith("max_"):
            [stated] = re.findall(rf"^\| {flag} \| (\S+)", page, re.MULTILINE)
            assert TypeAdapter(field.annotation).validate_python(stated) == field.default
    for metric in re.findall(r"# TYPE (gemmserve_\w+)", server.http.get("/metrics").text):
        assert f"`{metric}`" in page
    for code, status in STATUS.items():
        assert re.search(rf"\| [^|]*{status}.*`{code}`", (ROOT / "docs/api.md").read_text())
