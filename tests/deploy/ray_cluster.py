"""A Ray cluster of one node, which keeps to loopback and reports to nobody."""

from tempfile import TemporaryDirectory

from tests.deploy.rig import BIN

LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or it reports that it does not report
}


def start_ray(rig, cores, env):
    """Returns the variables with which a program reaches it."""
    # Without this file Ray asks the clouds' metadata services where it is, reporting or not.
    (rig.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    sessions = rig.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))  # a short path
    env = env | LOCAL | {"RAY_TMPDIR": sessions}
    flags = [f"--num-cpus={cores}", "--include-dashboard=false", "--object-store-memory=400000000"]
    assert rig.start("token", BIN / "ray", "get-auth-token", "--generate", env=env).wait() == 0
    head = rig.start("head", BIN / "ray", "start", "--head", "--block", *flags, env=env)
    rig.callback(head.wait, 60)
    rig.callback(head.terminate)  # which ends the cluster's other processes
    rig.wait(lambda: "Ray runtime started" in rig.log("head").read_text(), process=head)
    return env
