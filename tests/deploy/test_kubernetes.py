"""The manifests, on a real API server that enforces the restricted Pod Security Standard."""

import json
import shutil
import subprocess

import pytest
import trustme

from gemmserve.service.settings import ServerSettings
from tests.deploy.rig import DEPLOY, ROOT, Rig, answers, output_of

URL, TOKEN = "https://127.0.0.1:6443", "not-a-secret"
KINDS = {"ConfigMap", "Deployment", "HorizontalPodAutoscaler", "PodDisruptionBudget", "Service"}
DRY_RUN = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with Rig(folder := tmp_path_factory.mktemp("kubernetes")) as rig:
        (folder / "tokens").write_text(f"{TOKEN},tester,1,system:masters\n")
        trustme.CA().private_key_pem.write_to_path(folder / "key")
        rig.start("etcd", "etcd", "--data-dir=etcd", cwd=folder)
        rig.start(
            "apiserver",
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=certificates"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=192.0.2.0/24"),
            *("--token-auth-file=tokens", f"--service-account-issuer={URL}"),
            *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
            cwd=folder,
        )
        key = {"Authorization": f"Bearer {TOKEN}"}
        rig.wait(lambda: answers(f"{URL}/readyz", headers=key))
        command = [
            *("kubectl", "--kubeconfig=/dev/null", f"--cache-dir={folder}/cache"),
            *(f"--server={URL}", f"--token={TOKEN}", "--namespace=strict"),
            f"--certificate-authority={folder}/certificates/apiserver.crt",
        ]
        output_of(*command, "create", "namespace", "strict")
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        output_of(*command, "label", "namespace", "strict", *labels)
        yield command


def dry_run(kubectl, name):
    text = output_of(*kubectl, "apply", *DRY_RUN, "--kustomize", DEPLOY / "kubernetes" / name)
    return {item["kind"]: item for item in json.loads(text)["items"]}


@pytest.mark.parametrize("name", ["base", "gpu"])
def test_the_manifests_are_accepted_and_agree(kubectl, name):
    objects = dry_run(kubectl, name)
    assert objects.keys() == KINDS
    deployment, variables = objects["Deployment"], objects["ConfigMap"]["data"]
    labels, pod = (deployment["spec"]["template"][part] for part in ("metadata", "spec"))
    [container] = pod["containers"]
    assert objects["Service"]["spec"]["selector"] == labels["labels"]
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels["labels"]
    target = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == deployment["metadata"]["name"]
    assert (
        container["envFrom"][0]["configMapRef"]["name"] == objects["ConfigMap"]["metadata"]["name"]
    )

    settings = ServerSettings(
        **{key.removeprefix("GEMMSERVE_").lower(): text for key, text in variables.items()}
    )
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"http": settings.port, "grpc": settings.grpc_port}
    assert {port["targetPort"] for port in objects["Service"]["spec"]["ports"]} == ports.keys()
    limits = container["resources"]["limits"]
    budgets = settings.memory_budget + settings.max_in_flight_size + settings.max_scratch_size
    assert budgets < int(limits["memory"].removesuffix("Gi")) << 30
    shutdown = settings.shutdown_delay + settings.shutdown_timeout
    assert shutdown < pod["terminationGracePeriodSeconds"]
    assert ("nvidia.com/gpu" in limits) == ("opencl" in settings.devices) == (name == "gpu")


@pytest.mark.parametrize("name", ["base", "gpu"])
def test_a_pod_needs_a_key_but_its_probes_do_not(kubectl, rig, name):
    pod = dry_run(kubectl, name)["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    [volume] = [one for one in pod["volumes"] if "secret" in one]
    [mount] = [one for one in container["volumeMounts"] if one["name"] == volume["name"]]
    [item], [variable] = volume["secret"]["items"], container["env"]
    assert not volume["secret"].get("optional")
    assert variable["value"] == f"{mount['mountPath']}/{item['path']}"
    command = f"secret generic {volume['secret']['secretName']} --from-file={item['key']}"
    assert command in (ROOT / "docs/deployment.md").read_text()

    (keys := rig.folder / "keys").write_text(f"{TOKEN} run\n")
    rig.serve("pod", "192.0.2.20", {variable["name"]: str(keys)})
    url = "http://192.0.2.20:8000"
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert answers(url + container[probe]["httpGet"]["path"])
    headers = {"Host": "gemmserve.strict.svc:8000"}
    assert not answers(f"{url}/metrics", headers=headers)
    assert answers(f"{url}/metrics", headers=headers | {"Authorization": f"Bearer {TOKEN}"})


def test_the_documented_overlay_is_accepted(kubectl, tmp_path):
    shutil.copytree(DEPLOY / "kubernetes/base", tmp_path / "base")
    (overlay := tmp_path / "mine").mkdir()
    text = (ROOT / "docs/deployment.md").read_text().split("```yaml")[1].partition("```")[0]
    (overlay / "kustomization.yaml").write_text(text)
    objects = dry_run(kubectl, overlay)
    [container] = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "registry.example.com/gemmserve:0.2.0"
    assert objects["ConfigMap"]["data"]["GEMMSERVE_STORE"] == "s3://bucket/prefix"


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        ("readinessProbe", "readynessProbe", "unknown field"),
    ],
)
def test_the_server_would_refuse_a_mistake(kubectl, right, wrong, complaint):
    manifests = output_of("kubectl", "kustomize", DEPLOY / "kubernetes/base").replace(right, wrong)
    command = [*kubectl, "apply", *DRY_RUN, "--filename=-"]
    done = subprocess.run(command, input=manifests, text=True, capture_output=True)
    assert done.returncode and complaint in done.stderr
