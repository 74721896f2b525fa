"""Digests as ETags: conditional changes and reads, of weights and models alike."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.importers.networks import Net
from tests.serving import serving


def weights(number):
    return b"[[%d]]" % number


def model(number):
    net = Net((1, number))
    net.Relu("x")
    return net.bytes()


KINDS = pytest.mark.parametrize(("kind", "body"), [("weights", weights), ("models", model)])


@KINDS
def test_a_guarded_change_happens_only_to_what_it_names(server, kind, body):
    http, path = server.http, f"/{kind}/guarded"

    def put(number, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return http.put(path, content=body(number), headers=headers)

    assert put(1, if_match="*").status_code == 412
    first = put(1, if_none_match="*")
    old = first.headers["etag"]
    assert old == f'"{first.json()["digest"]}"'
    refused = put(2, if_none_match="*")
    assert (refused.status_code, refused.json()["code"]) == (412, "precondition_failed")
    assert put(2, if_match="").status_code == put(2, if_match="junk").status_code == 422
    assert http.get(path).headers["etag"] == old

    new = put(2, if_match=old).headers["etag"]
    assert put(3, if_match=old).status_code == 412
    assert http.delete(path, headers={"if-match": old}).status_code == 412
    assert http.delete(path, headers={"if-none-match": new}).status_code == 412
    assert http.get(path).headers["etag"] == new != old
    assert http.delete(path, headers=[("if-match", old), ("if-match", new)]).is_success


@KINDS
@pytest.mark.parametrize(
    "accept", ["application/json", "application/x-npy, application/octet-stream"]
)
def test_a_read_may_be_conditional(server, kind, body, accept):
    path = f"/{kind}/read"
    old, new = (server.http.put(path, content=body(n)).headers["etag"] for n in (1, 2))

    def get(name, tag):
        return server.http.get(path, headers={"accept": accept, name: tag})

    unchanged = get("if-none-match", new)
    assert (unchanged.status_code, unchanged.content, unchanged.headers["etag"]) == (304, b"", new)
    assert unchanged.headers["vary"] == "Accept"
    changed = get("if-none-match", old)
    assert (changed.status_code, changed.headers["etag"]) == (200, new)
    assert (get("if-match", old).status_code, get("if-match", new).status_code) == (412, 200)


def test_of_many_guarded_changes_one_wins(server):
    tag = server.http.put("/weights/raced", content=weights(0)).headers["etag"]

    def put(number):
        return server.http.put("/weights/raced", content=weights(number), headers={"if-match": tag})

    with ThreadPoolExecutor(8) as threads:
        statuses = [answer.status_code for answer in threads.map(put, range(1, 9))]
    assert sorted(statuses) == [200] + [412] * 7
    assert server.client.weights.get("raced").data == statuses.index(200) + 1


def test_replicas_on_one_store_guard_against_each_other(shared):
    with serving(shared.location, store_refresh=1000) as one, serving(shared.location) as other:
        stale = {"if-match": one.http.put("/weights/w", content=weights(1)).headers["etag"]}
        assert other.http.put("/weights/w", content=weights(2), headers=stale).is_success
        assert one.http.put("/weights/w", content=weights(3), headers=stale).status_code == 412
        assert one.http.delete("/weights/w", headers=stale).status_code == 412
