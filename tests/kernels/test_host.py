import os

import pytest

from gemmserve.kernels.host import default_threads, memory_limit, processor_name

MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V1 = "4:memory:/pod\n3:cpuacct,cpu:/pod\n"


def mount(folder, kind, options="rw", top="/"):
    return f"37 36 0:33 {top} /sys/fs/cgroup/{folder} rw shared:9 - {kind} {kind} {options}\n"


def v1_mounts(top="/", cpu="cpu,cpuacct"):
    return (
        mount("", "tmpfs")
        + mount("cpuset", "cgroup", "rw,cpuset", top)
        + mount(cpu, "cgroup", "rw,cpu,cpuacct", top)
        + mount("memory", "cgroup", "rw,memory", top)
    )


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


V2_MOUNTS = mount("", "cgroup2")


def system(root, membership, mounts, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)


@pytest.mark.usefixtures("many_cores")
@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("/", {}, 64),
        ("/", {"cpu.max": "200000 100000\n"}, 2),
        ("/", {"cpu.max": "max 100000\n"}, 64),
        ("/", {"cpu.max": "250000 100000\n"}, 2),
        ("/", {"cpu.max": "10000 100000\n"}, 1),
        ("/", {"cpu.max": "9900000 100000\n"}, 64),
        ("/a/b", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        ("/a/b", {"a/b/cpu.max": "200000 50000\n", "c/cpu.max": "100000 100000\n"}, 4),
    ],
)
def test_default_threads_respects_version_2_quotas(group, files, expected, tmp_path):
    assert default_threads(system(tmp_path, f"0::{group}\n", V2_MOUNTS, files)) == expected


@pytest.mark.usefixtures("many_cores")
@pytest.mark.parametrize(
    ("mounts", "files", "expected"),
    [
        (v1_mounts(), v1_quota("cpu,cpuacct/pod", 200000), 2),
        (v1_mounts(), v1_quota("cpu,cpuacct/pod", -1), 64),
        (v1_mounts(cpu=r"any\040name"), v1_quota("any name/pod", 500000), 5),
        (v1_mounts("/pod"), v1_quota("cpu,cpuacct", 600000) | v1_quota("cpu,cpuacct/pod", 1), 6),
        (v1_mounts("/renamed"), v1_quota("cpu,cpuacct", 700000), 7),
    ],
)
def test_default_threads_finds_version_1_wherever_it_is_mounted(mounts, files, expected, tmp_path):
    assert default_threads(system(tmp_path, V1, mounts, files)) == expected


def test_default_threads_respects_affinity(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 5, 7}, raising=False)
    assert default_threads(tmp_path) == 3


@pytest.mark.parametrize(
    ("membership", "mounts", "files", "expected"),
    [
        ("", "", {}, MACHINE),
        ("0::/\n", V2_MOUNTS, {"memory.max": "max\n"}, MACHINE),
        ("0::/a/b\n", V2_MOUNTS, {"a/memory.max": "4096\n", "a/b/memory.max": "8192\n"}, 4096),
        (V1, v1_mounts(), {"memory/pod/memory.limit_in_bytes": "8192\n"}, 8192),
        (V1, v1_mounts("/pod"), {"memory/memory.limit_in_bytes": f"{2**63 - 4096}\n"}, MACHINE),
    ],
)
def test_memory_limit_is_the_tightest(membership, mounts, files, expected, tmp_path):
    assert memory_limit(system(tmp_path, membership, mounts, files)) == expected


def test_processor_name_is_one_line():
    assert processor_name().splitlines() == [processor_name().strip()]
