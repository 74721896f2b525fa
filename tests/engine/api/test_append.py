"""Appending rows to a stored tensor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Engine, GemmserveError, Tensor
from tests.serving import serving

ROWS = np.random.default_rng(0).standard_normal((9, 5), np.float32)
BYTES = np.uint8([[1, 2], [3, 4]])


@pytest.mark.parametrize("first", [1, 4])
@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "axis": 0}])
def test_appends_give_what_one_put_would(api, options, first):
    api.weights.put("appended", ROWS[:first], **options)
    assert api.weights.append("appended", ROWS[first:8]) == first
    assert api.weights.append("appended", ROWS[8:]) == 8
    assert api.weights.describe("appended").digest == api.weights.put("whole", ROWS, **options)
    best = api.gemm(ROWS[8:], "appended", transpose_b=True, top_k=1)
    assert best["indices"].data.item() == np.argmax(ROWS @ ROWS[8])


@pytest.mark.parametrize(
    ("old", "new", "axis"),
    [
        (Tensor(BYTES, 0.5, 3), Tensor(BYTES, 0.5, 3), None),
        (Tensor(BYTES, 0.5, 3), Tensor(BYTES, 0.25, 1), 0),
        (Tensor(BYTES, [0.5, 2], [3, 4], 0), Tensor(BYTES[:1], 0.25), 0),
        (Tensor(BYTES, [0.5, 2], axis=1), Tensor(BYTES[:1], [0.5, 2], axis=1), 1),
    ],
)
def test_quantized_rows_keep_their_real_values(api, old, new, axis):
    api.weights.put("appended", old)
    api.weights.append("appended", new)
    whole = api.weights.get("appended")
    assert whole.axis == axis
    assert_array_equal(whole.dequantize(), np.vstack([old.dequantize(), new.dequantize()]))


@pytest.mark.parametrize(
    ("old", "new", "field", "word"),
    [
        (ROWS, ROWS[0], "rows", "shape"),
        (ROWS, ROWS[:, :2], "rows", "shape"),
        (ROWS, np.int8(ROWS), "rows", "convert"),
        (Tensor(BYTES, 0.5), BYTES, "rows", "scale"),
        (BYTES, Tensor(BYTES, 0.5), "rows", "scale"),
        (Tensor(BYTES, [1, 2], axis=1), Tensor(BYTES, [1, 3], axis=1), "rows", "quantization"),
        (Tensor(np.int8(BYTES), 0.5), np.float32([[1, np.nan]]), "rows", "NaN"),
        ({"a": ROWS, "b": ROWS}, ROWS, "name", "group"),
    ],
)
def test_rows_that_do_not_fit_change_nothing(api, old, new, field, word):
    digest = api.weights.put("appended", old)
    with pytest.raises(GemmserveError, match=word) as refusal:
        api.weights.append("appended", new)
    assert (refusal.value.code, refusal.value.field) == ("invalid", field)
    assert api.weights.describe("appended").digest == digest


def test_the_name_must_exist_and_meet_the_condition(api):
    digest = api.weights.put("appended", ROWS)
    assert api.weights.append("appended", ROWS, if_match=digest) == 9
    for name, code in ("appended", "precondition_failed"), ("never-put", "not_found"):
        with pytest.raises(GemmserveError) as refusal:
            api.weights.append(name, ROWS, if_match=digest)
        assert refusal.value.code == code


def test_another_replica_that_comes_first_loses_nothing(shared):
    with (
        Engine(store=shared.location, devices="cpu", store_refresh=1000) as ours,
        Engine(store=shared.location, devices="cpu") as theirs,
    ):
        ours.weights.put("rows", ROWS[:1])
        catalog = ours._core.catalogs["weights"]

        def put_late(*arguments):
            patch.undo()
            theirs.weights.put("rows", ROWS[:3])
            return catalog.put(*arguments)

        patch = pytest.MonkeyPatch()
        patch.setattr(catalog, "put", put_late)
        assert ours.weights.append("rows", ROWS[3:]) == 3
        assert_array_equal(ours.weights.get("rows").data, ROWS)


def test_appends_at_once_each_learn_their_place(server):
    weights = server.client.weights
    weights.put("crowded", [[-1.0]])
    with ThreadPoolExecutor(6) as threads:
        places = list(threads.map(lambda n: weights.append("crowded", [[n], [n]]), range(12)))
    stored = weights.get("crowded").data[:, 0]
    assert len(stored) == 25
    assert [stored[place : place + 2].tolist() for place in places] == [[n, n] for n in range(12)]


def test_over_http_it_takes_json_and_the_right_to_store(tmp_path):
    (keys := tmp_path / "keys").write_text("writer store\nreader run\n")
    with serving(tmp_path / "store", api_key_file=keys) as served:
        writer, reader = ({"Authorization": f"Bearer {key}"} for key in ("writer", "reader"))
        served.http.put("/weights/w", json=[[1.5]], headers=writer).raise_for_status()
        assert served.http.patch("/weights/w", json=[[2]], headers=reader).status_code == 403
        refused = served.http.patch("/weights/w?quantize=int8", json=[[2]], headers=writer)
        assert refused.json()["field"] == "quantize"
        assert served.http.patch("/weights/w", json=[[2]], headers=writer).json()["shape"] == [2, 1]
