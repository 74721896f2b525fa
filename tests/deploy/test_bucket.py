"""The replicas' tests again, on a real S3 server."""

import time
import uuid

import pytest

from gemmserve import Engine, GemmserveError
from gemmserve.engine.store import bucket
from tests.deploy.seaweed import BUCKET, VARIABLES
from tests.engine.store.common import value
from tests.engine.store.test_conditions import (  # noqa: F401
    test_a_condition_is_judged_by_the_store_and_not_by_what_a_replica_remembers,
    test_a_large_upload_keeps_its_condition,
    test_conditions_in_a_shared_store,
    test_one_of_many_creates_a_name_and_one_deletes_it,
    test_replicas_that_count_together_lose_no_step,
)
from tests.engine.store.test_history import (  # noqa: F401
    start,
    test_copies_are_made_where_neither_links_nor_the_bucket_can,
    test_guarded_writers_at_once_lose_no_version,
    test_unguarded_writers_at_once_lose_no_version,
)
from tests.service.test_replicas import *  # noqa: F403
from tests.serving import wait_until
from tests.sharing import Shared


@pytest.fixture
def shared(seaweed, monkeypatch):
    for name, text in VARIABLES.items():
        monkeypatch.setenv(name, text)
    monkeypatch.setattr(bucket, "READ_STALL", 2.0)
    return Shared(f"s3://{BUCKET}/{uuid.uuid4()}", seaweed.frozen)


def test_wrong_settings_are_named(shared, monkeypatch):
    with pytest.raises(GemmserveError, match=r"create the bucket|credentials"):
        Engine(store="s3://another")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(GemmserveError, match="refuses this server's credentials"):
        Engine(store=shared.location)


def test_changes_are_seen_at_the_default_refresh(shared):
    settings, delays = {"store": shared.location, "devices": "cpu", "threads": 1}, []
    with Engine(**settings) as one, Engine(**settings) as other:
        for version in range(21):
            one.weights.put("w", [[version]])
            begun = time.monotonic()
            wait_until(lambda version=version: value(other, "w") == version)
            delays.append(time.monotonic() - begun)
    print(f"the slowest of 20 replacements was seen after {max(delays[1:]):.2f} s")
