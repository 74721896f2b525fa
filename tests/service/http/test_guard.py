"""Keys and their rights, and the checks against other sites' pages."""

import pytest

from gemmserve import Client, GemmserveError
from tests.engine.importers.networks import Net
from tests.fuzz.subject import Request, subject
from tests.serving import serving

REQUEST = {"a": [[1, 2]], "b": [[3], [4]]}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:9"}, 200),
        ({"host": "[::1]:9", "origin": "http://[::1]:9"}, 200),
        ({"host": "192.0.2.7:8000"}, 200),
        ({"host": "GemmServe:8000"}, 200),
        ({"host": "gemmserve.default.svc"}, 200),
        ({"host": "gemmserve.default.svc.cluster.local."}, 200),
        ({"host": "host.docker.internal"}, 200),
        ({"host": "pages.example"}, 403),
        ({"host": "localhost.pages.example"}, 403),
        ({"host": "127.0.0.1.pages.example"}, 403),
        ({"host": "pages.notlocal"}, 403),
        ({"host": "[oops"}, 403),
        ({"origin": "https://pages.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:9", "origin": "http://localhost:10"}, 403),
    ],
)
def test_other_sites_are_refused(server, headers, status):
    assert server.http.post("/gemm", json=REQUEST, headers=headers).status_code == status
    assert server.http.get("/weights", headers=headers).status_code == status


def test_a_public_name_must_be_listed(tmp_path):
    listed = "https://API.one.example:8443/, *.two.example"
    with serving(tmp_path, threads=1, allowed_hosts=listed) as served:

        def get(host):
            return served.http.get("/weights", headers={"host": host})

        assert all(get(host).is_success for host in ("api.one.example", "a.b.two.example", "db"))
        for host in ("one.example", "two.example", "nottwo.example"):
            assert "--allowed-hosts" in get(host).json()["error"]


def test_listening_everywhere_keeps_the_check():
    with subject([], host="0.0.0.0", threads=1) as app:  # which has no socket
        assert app.ask(Request("GET /weights", {"host": "pages.example"}, b""))[0] == 403


def test_keys_and_their_rights(tmp_path):
    keys, net = tmp_path / "keys", Net((1, 1))
    net.Relu("x")
    keys.write_text("\ufeff# ours\r\nowner\r\n\r\ncaller RUN\r\nuploader store\r\n")
    with serving(tmp_path / "store", api_key_file=keys) as served:

        def outcomes(key):
            with Client(served.url, api_key=key) as client:
                yield outcome(client.weights.put, "w", [[1]]), outcome(client.weights.get, "w")
                yield outcome(client.models.put, "m", net.bytes()), outcome(client.models.get, "m")
                yield outcome(client.gemm, [[1]], "w"), outcome(client.weights.describe, "w")

        allowed, refused = ("ok", "ok"), ("forbidden", "forbidden")
        assert [*outcomes("owner")] == [allowed] * 3
        assert [*outcomes("caller")] == [refused, refused, allowed]
        assert [*outcomes("uploader")] == [allowed, allowed, ("forbidden", "ok")]
        assert {*outcomes("own"), *outcomes(None)} == {("unauthorized", "unauthorized")}
        assert served.http.get("/metrics").headers["www-authenticate"] == "Bearer"
        assert served.http.get("/health/ready", headers={"host": "any.example"}).is_success


def outcome(call, *arguments):
    try:
        call(*arguments)
    except GemmserveError as error:
        return error.code
    return "ok"


def test_a_key_in_the_environment_is_required(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSERVE_API_KEY", "secret\n")
    with serving(tmp_path, threads=1) as served:
        assert served.http.get("/weights").status_code == 401
        assert served.http.get("/weights", headers={"authorization": "Bearer secret"}).is_success
