"""examples/embed_parquet.py on a local Ray cluster."""

import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from gemmserve import Engine
from tests.deploy.ray_cluster import start_ray
from tests.deploy.rig import ROOT, Rig
from tests.text_models import WORDS, text_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def example(model, tmp_path_factory):
    """Runs it in a folder, and gives its status and all that it printed."""
    with Rig(tmp_path_factory.mktemp("ray")) as rig:
        env = start_ray(rig, 3, {}) | {"PYTHONPATH": str(ROOT), "RAY_DEDUP_LOGS": "0"}

        def run(folder, *arguments):
            rig.log("example").unlink(missing_ok=True)
            command = [sys.executable, "-m", "examples.embed_parquet", "--model", model, *arguments]
            status = rig.start("example", *command, env=env, cwd=folder).wait(300)
            return status, rig.log("example").read_text()

        yield run


def test_each_row_gets_the_bytes_of_one_engine_from_any_number_of_workers(example, model, tmp_path):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, length)) for length in random.integers(1, 30, 1500)]
    texts[:4] = "", None, "größer 🐈", "cat " * 200
    texts += [None] * 300  # a whole file, and so a whole batch
    table = pa.table({"id": range(len(texts)), "body": texts})
    (source := tmp_path / "texts").mkdir()
    parquet.write_table(table[:1500], source / "0.parquet")
    parquet.write_table(table[1500:], source / "1.parquet")

    status, printed = example(tmp_path, "texts", "out", "--column=body", "--truncate", "--compare")
    assert status == 0, printed
    digests = {line.split()[-1] for line in printed.splitlines() if line.startswith(("1 w", "2 w"))}
    assert len(digests) == 1 and printed.count("has its first rows") == 2 + 1, printed

    embedded = parquet.read_table(tmp_path / "out").sort_by("id")
    assert embedded.drop_columns("embedding").equals(table)
    assert embedded["embedding"].type.value_type == pa.float32()
    with Engine(devices="cpu", threads=1) as engine:
        assert engine.models.put("model", model, truncate=True) in printed
        alone = [None if text is None else engine.embed("model", text).tolist() for text in texts]
    assert embedded["embedding"].to_pylist() == alone


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--column=other", ["give --column"]),
        ("--workers=3", ["--workers times"]),
        ("--workers=1", ["--truncate", "begins 'dog dog"]),
    ],
)
def test_a_refusal_names_its_cure(example, tmp_path, flag, words):
    parquet.write_table(pa.table({"text": [None, "cat", "dog " * 200]}), tmp_path / "long.parquet")
    status, printed = example(tmp_path, "long.parquet", "out", flag)
    assert status == 1 and all(word in printed for word in words), printed
