import os

import pytest

from gemmserve.kernels.cpu import default_threads, processor_name

V1 = "4:memory:/pod\n3:cpu,cpuacct:/pod\n"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 64),
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        ("0::/a/b\n", {"a/b/cpu.max": "200000 50000\n", "c/cpu.max": "100000 100000\n"}, 4),
        (V1, v1_quota("cpu,cpuacct/pod", 500000), 5),
        (V1, v1_quota("cpu,cpuacct", 600000), 6),  # a container sees its own group as the root
        (V1, v1_quota("cpu,cpuacct/pod", -1), 64),
    ],
)
def test_default_threads_respects_quotas(membership, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == expected


def test_default_threads_respects_affinity(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 5, 7}, raising=False)
    assert default_threads(tmp_path) == 3


def test_processor_name_is_one_line():
    assert processor_name().splitlines() == [processor_name().strip()]
