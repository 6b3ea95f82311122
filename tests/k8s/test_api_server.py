"""A real kube-apiserver, with KubeRay's CRDs, judges every overlay."""

import gzip
import json
import os
import secrets
import subprocess
from pathlib import Path

import pytest

from tests.k8s.rendered import K8S, OVERLAYS, Overlay, applied_once, monitoring
from tests.support.servers import free_port, missing, program, running, wait_for


class ApiServer:
    def __init__(self, folder, port, token):
        self._kubectl = [program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--token={token}"]
        self._kubectl += [f"--certificate-authority={folder}/apiserver.crt", f"--cache-dir={folder}/cache"]
        self._kubectl += [f"--kubeconfig={os.devnull}"]

    def kubectl(self, *arguments, text=None):
        return subprocess.run([*self._kubectl, *arguments], input=text, capture_output=True, text=True)

    def apply(self, text):
        done = self.kubectl("apply", "--server-side", "-f", "-", text=text)
        assert done.returncode == 0, done.stderr

    def complaints(self, objects):
        # One document each: kubectl would check a List itself, instead of the server.
        text = "\n".join(map(json.dumps, objects))
        done = self.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", text=text)
        assert done.stderr or len(done.stdout.splitlines()) == len(objects)
        return done.stderr


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    crds = sorted(Path(os.environ.get("KUBERAY_CRDS", os.devnull)).glob("ray.io_*.yaml*"))
    if not crds:
        missing("KUBERAY_CRDS does not name a folder with KubeRay's CRDs; see docs/kubernetes.md")
    folder, port, token = tmp_path_factory.mktemp("apiserver"), free_port(), secrets.token_hex()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    etcd = [program("etcd"), f"--data-dir={folder}/etcd", "--unsafe-no-fsync", f"--listen-peer-urls={peers}"]
    etcd += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    apiserver = [
        program("kube-apiserver"),
        f"--etcd-servers={clients}",
        f"--cert-dir={folder}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--token-auth-file={folder}/tokens",
        f"--service-account-key-file={folder}/key",
        f"--service-account-signing-key-file={folder}/key",
        "--service-account-issuer=test",
        "--disable-admission-plugins=ServiceAccount",  # no controller is here to make the accounts
    ]
    with running(etcd, folder / "etcd.log"), running(apiserver, folder / "apiserver.log"):
        server = ApiServer(folder, port, token)
        wait_for(lambda: server.kubectl("get", "--raw=/readyz").returncode == 0, "the API server")
        for crd in crds:
            server.apply(
                (gzip.decompress(crd.read_bytes()) if crd.suffix == ".gz" else crd.read_bytes()).decode()
            )
        wait_for(lambda: server.kubectl("get", "rayjobs,rayclusters").returncode == 0, "the CRDs")
        server.apply(json.dumps(applied_once("base/namespace.yaml")))
        yield server


def pod(name, template):
    metadata = template["metadata"] | {"name": name, "namespace": "forge-ray"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def pods_of(overlay):
    """With the containers and volumes that the operator and the StatefulSet add."""
    pods = json.loads(json.dumps(overlay.pods))
    options = overlay.cluster["autoscalerOptions"]
    autoscaler = {"name": "autoscaler", "image": "any", "securityContext": options["securityContext"]}
    pods["head"]["spec"]["containers"].append(autoscaler)
    pods["mlflow"]["spec"]["volumes"] = [
        {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "any"}}
        for claim in overlay.all("StatefulSet")[0]["spec"]["volumeClaimTemplates"]
    ]
    return [pod(role, template) for role, template in pods.items()]


@pytest.mark.parametrize("name", OVERLAYS)
def test_an_overlay_is_accepted_and_its_pods_are_restricted(server, name):
    overlay = Overlay(name)
    assert server.complaints(overlay.objects + pods_of(overlay)) == ""


def test_deleting_an_overlay_leaves_the_namespace_and_the_volume(server):
    assert server.complaints([applied_once("once/volume-one-node.yaml")]) == ""
    server.apply(json.dumps(applied_once("once/volume.yaml")))
    for name in OVERLAYS:
        for verb in (["apply"], ["delete", "--wait=false"]):
            done = server.kubectl(*verb, "-k", K8S / "overlays" / name)
            assert done.returncode == 0, done.stderr
    kept = server.kubectl("get", "-n", "forge-ray", "namespace/forge-ray", "pvc/shared", "-o", "json")
    assert ["deletionTimestamp" in each["metadata"] for each in json.loads(kept.stdout)["items"]] == [
        False
    ] * 2


def test_the_dashboard_is_accepted(server):
    assert server.complaints([each for each in monitoring() if each["kind"] == "ConfigMap"]) == ""


def test_the_server_refuses_a_misspelt_field_and_a_root_pod(server):
    overlay = Overlay("gpu")
    misspelt = overlay.ray | {"spec": overlay.job | {"backofLimit": 1}}
    root = pods_of(overlay)[0]
    root["spec"]["securityContext"]["runAsUser"] = 0
    complaints = server.complaints([misspelt, root])
    assert 'unknown field "spec.backofLimit"' in complaints
    assert 'violates PodSecurity "restricted' in complaints
