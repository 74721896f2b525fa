"""A real Prometheus, with the shipped configuration, scraping a real server."""

import json
import re
import shutil

import pytest
import yaml

from tests.deploy.rig import DEPLOY, Rig, answers, http
from tests.sharing import shared_folder
from tests.text_models import text_model

PROMETHEUS, ADDRESS, KEY = "http://127.0.0.1:9090", "192.0.2.10", "not-a-secret"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/gemmserve.json").read_text())
PANELS = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
[GROUP] = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]


def ask(path, **parameters):
    answer = http.get(f"{PROMETHEUS}/api/v1/{path}", params=parameters).json()
    assert answer["status"] == "success", answer
    return answer["data"]


def query(expression):
    return ask("query", query=expression.replace("$__rate_interval", "1m"))["result"]


def rules():
    return {rule["name"]: rule for group in ask("rules")["groups"] for rule in group["rules"]}


def start_prometheus(rig, env):
    """As its container would, with that container's folders in the rig's."""
    service = yaml.safe_load((DEPLOY / "compose/monitoring.yaml").read_text())["services"]
    service = service["prometheus"]
    assert env.keys() <= service["environment"].keys()

    def moved(text):
        return re.sub(r"(?<=[ =])/(tmp|etc|prometheus)", rf"{rig.folder}\g<0>", text)

    (rig.folder / "tmp").mkdir()
    settings = shutil.copytree(DEPLOY / "prometheus", rig.folder / "etc/prometheus")
    (settings / "prometheus.yml").write_text(moved((settings / "prometheus.yml").read_text()))
    words = [moved(word).replace("$$", "$") for word in service["entrypoint"] + service["command"]]
    rig.start("prometheus", *words, "--web.listen-address=127.0.0.1:9090", env=env)


@pytest.fixture(scope="module", params=[{}, {"GEMMSERVE_API_KEY": KEY}], ids=["open", "keyed"])
def scraped(tmp_path_factory, request):
    with Rig(folder := tmp_path_factory.mktemp("monitoring")) as rig:
        rig.resolve({"gemmserve-all": [ADDRESS]})
        start_prometheus(rig, request.param)
        model = text_model(folder / "tiny")
        settings = {"GEMMSERVE_STORE": str(folder / "store"), "GEMMSERVE_MODEL": str(model)}
        rig.serve("server", ADDRESS, settings | request.param)
        rig.wait(lambda: answers(f"{PROMETHEUS}/-/ready"))

        key = {"Authorization": f"Bearer {KEY}"}

        def has_rates():
            for b in ([[2]], "missing"):
                http.post(f"http://{ADDRESS}:8000/gemm", json={"a": [[1]], "b": b}, headers=key)
            http.post(f"http://{ADDRESS}:8000/embed", json={"inputs": "a cat"}, headers=key)
            return query("rate(gemmserve_tokens_total[1m]) > 0")

        rig.wait(has_rates)
        yield rig


def test_every_panel_has_data(scraped):
    assert [expression for expression in PANELS if not query(expression)] == []


def test_every_query_names_metrics_and_labels_that_exist(scraped):
    metrics, labels = set(ask("label/__name__/values")), set(ask("labels"))
    for expression in (*PANELS, *(rule["expr"] for rule in GROUP["rules"])):
        query(expression)
        # What is left without strings, ranges, keywords and functions is metrics and labels.
        bare = re.sub(r'"[^"]*"|\[[^]]*]|\b(or|unless|offset|sum by)\b|\w+\s*\(', " ", expression)
        names = set(re.findall(r"\b[A-Za-z_]\w*", bare))
        assert names & metrics and names <= metrics | labels, expression
        for stage in re.findall(r'stage!?="(\w+)"', expression):
            assert stage in ask("label/stage/values")


def test_the_alerts_are_quiet_until_something_is_wrong(scraped):
    scraped.wait(lambda: {rule["state"] for rule in rules().values()} == {"inactive"}, 30)
    assert {name: rule["health"] for name, rule in rules().items()} == {
        rule["alert"]: "ok" for rule in GROUP["rules"]
    }
    with shared_folder(scraped.folder / "store").outage():
        [alert] = scraped.wait(lambda: rules()["GemmserveStoreDown"]["alerts"], 30)
    assert alert["annotations"]["summary"].startswith(f"{ADDRESS}:8000 cannot use the store")


def test_the_panels_use_the_provisioned_source():
    text = (DEPLOY / "grafana/datasources/prometheus.yaml").read_text()
    [source] = yaml.safe_load(text)["datasources"]
    assert {panel["datasource"]["uid"] for panel in DASHBOARD["panels"]} == {source["uid"]}
