"""What no schema checks: the operator's own rules, and values that must agree across files."""

import importlib.metadata
import json
import re
import runpy
import shlex
import shutil
import subprocess
import zipfile
from urllib.parse import urlsplit

import pytest
import yaml

import forge_ray
from forge_ray.checkpoint.snapshot_store import STORE_SHARE, placement
from forge_ray.cluster.connect import SUPPORTED_RAY
from forge_ray.cluster.submission import save_on_term_seconds
from forge_ray.config.parse import parse_assignments, updated
from forge_ray.models.shape import resolve_model
from forge_ray.train.layout import WorkerSpec, choose_layout, workers_like
from forge_ray.train.memory import GIB, snapshot_bytes, staging_bytes, state_bytes
from tests.k8s.rendered import K8S, OVERLAYS, Overlay, applied_once, monitoring
from tests.support.servers import CHECKOUT, program

DOCKERFILE = (CHECKOUT / "Dockerfile").read_text()
LLAMA_3_VOCABULARY = 128_256
SPOT_NODES = [
    {"karpenter.sh/capacity-type": "spot"},
    {"eks.amazonaws.com/capacityType": "SPOT"},
    {"cloud.google.com/gke-spot": "true"},
    {"kubernetes.azure.com/scalesetpriority": "spot"},
]
LASTING_NODES = [{}, {"karpenter.sh/capacity-type": "on-demand"}]


@pytest.fixture(params=OVERLAYS)
def overlay(request):
    return Overlay(request.param)


@pytest.fixture(params=[name for name in OVERLAYS if name != "standing"])
def with_job(request):
    return Overlay(request.param)


def job_of(overlay):
    python, file, *settings = shlex.split(overlay.job["entrypoint"])
    assert python == "python"
    return updated(runpy.run_path(CHECKOUT / file)["recipe"](), parse_assignments(settings))


def workers_per_pod(overlay):
    return overlay.container("worker")["resources"]["limits"].get("nvidia.com/gpu", 1)


def matches(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        (labels.get(rule["key"]) in rule["values"]) == {"In": True, "NotIn": False}[rule["operator"]]
        for rule in selector.get("matchExpressions", [])
    )


def may_run_on(pod, node):
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return any(matches(term, node) for term in required["nodeSelectorTerms"])


def may_connect(overlay, source, role, port):
    """`source` is a role, or another namespace."""
    is_ours = source in overlay.pods

    def is_source(peer):
        if "namespaceSelector" in peer:
            return matches(peer["namespaceSelector"], {"kubernetes.io/metadata.name": source})
        return is_ours and matches(peer["podSelector"], overlay.pods[source]["metadata"]["labels"])

    policies = [each["spec"] for each in overlay.all("NetworkPolicy")]
    policies = [
        each for each in policies if matches(each["podSelector"], overlay.pods[role]["metadata"]["labels"])
    ]
    return not policies or any(
        any(map(is_source, rule["from"])) and {"port": port} in rule.get("ports", [{"port": port}])
        for policy in policies
        for rule in policy.get("ingress", [])
    )


def test_the_operators_rules_for_a_cluster(overlay):
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?", overlay.ray["metadata"]["name"])
    assert overlay.cluster["authOptions"] == {"mode": "token", "secretName": "ray-token"}
    assert overlay.cluster["enableInTreeAutoscaling"]
    assert overlay.cluster["autoscalerOptions"]["version"] == "v2"
    workers = overlay.groups["worker"]
    assert workers["minReplicas"] <= workers.get("replicas", workers["minReplicas"]) <= workers["maxReplicas"]
    for role in overlay.groups:
        assert overlay.pods[role]["spec"]["restartPolicy"] == "Never"
        assert not {"RAY_ENABLE_AUTOSCALER_V2", "RAY_REDIS_ADDRESS", "RAY_AUTH_MODE"} & set(overlay.env(role))
    # The autoscaler calls the Kubernetes API from the head's pod.
    assert overlay.pods["head"]["spec"].get("automountServiceAccountToken", True)


def test_a_failed_job_is_retried_and_a_finished_one_frees_its_machines(with_job):
    assert with_job.job["backoffLimit"] > 0
    assert with_job.job["shutdownAfterJobFinishes"]
    assert not {"deletionStrategy", "activeDeadlineSeconds", "jobId"} & set(with_job.job)
    assert with_job.pods["submitter"]["spec"]["restartPolicy"] == "Never"


def test_a_drain_ends_just_inside_the_grace_period(overlay):
    for role in overlay.groups:
        drain = float(overlay.env(role)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 5 <= overlay.pods[role]["spec"]["terminationGracePeriodSeconds"] - drain <= 15
        # The operator would put a command before `ray start`, and a hook would use up the grace period.
        assert not {"command", "args", "lifecycle"} & set(overlay.container(role))


def test_a_deleted_job_has_most_of_the_grace_period_to_save(overlay, monkeypatch):
    monkeypatch.delenv("RAY_JOB_STOP_WAIT_TIME_S", raising=False)
    assert save_on_term_seconds() == 1
    monkeypatch.setenv("RAY_JOB_STOP_WAIT_TIME_S", overlay.env("head")["RAY_JOB_STOP_WAIT_TIME_S"])
    assert 100 < save_on_term_seconds() < overlay.pods["head"]["spec"]["terminationGracePeriodSeconds"]


def test_the_manual_installs_an_operator_that_waits_for_a_lost_head():
    (setting,) = applied_once("once/operator-values.yaml")["env"]
    assert setting["name"] == "RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS" and int(setting["value"]) >= 3600
    assert "--values k8s/once/operator-values.yaml" in (CHECKOUT / "docs/kubernetes.md").read_text()


@pytest.mark.parametrize("rules", [".gitignore", ".rayignore"])
def test_credentials_and_corpora_stay_out_of_git_and_of_rays_upload(tmp_path, rules):
    from ray._private.runtime_env.packaging import create_package

    folder = tmp_path / "checkout"
    for name in ("storage.env", "k8s/trackers.env", ".env", "corpus/a.jsonl", "dataset/a", "jobs/tiny.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    shutil.copy(CHECKOUT / rules, folder)
    create_package(str(folder), tmp_path / "upload.zip", include_gitignore=True)
    with zipfile.ZipFile(tmp_path / "upload.zip") as upload:
        assert {name for name in upload.namelist() if not name.endswith("/")} == {rules, "jobs/tiny.py"}
    if rules == ".gitignore":
        subprocess.run([program("git"), "init", "--quiet"], cwd=folder, check=True)
        seen = subprocess.check_output(
            ["git", "ls-files", "--others", "--exclude-standard"], cwd=folder, text=True
        )
        assert seen.split() == [rules, "jobs/tiny.py"]


def test_only_gpu_workers_run_on_spot_nodes(overlay):
    assert overlay.start_options("head")["num_cpus"] == 0
    for role in {"head", "submitter"} & set(overlay.pods):
        assert not any(may_run_on(overlay.pods[role], node) for node in SPOT_NODES)
        assert all(may_run_on(overlay.pods[role], node) for node in LASTING_NODES)
    has_gpus = "nvidia.com/gpu" in overlay.container("worker")["resources"]["limits"]
    assert overlay.env("head")["FORGE_RAY_GPU_WORKERS"] == str(int(has_gpus))
    if has_gpus:
        assert all(may_run_on(overlay.pods["worker"], node) for node in SPOT_NODES)
    else:
        assert "affinity" not in overlay.pods["worker"]["spec"]


def test_the_image_has_the_versions_that_the_manifests_name(overlay):
    ray = overlay.cluster["rayVersion"]
    pins = (CHECKOUT / "constraints.txt").read_text().splitlines()
    assert f"ray=={ray}" in pins
    assert ray.startswith(f"{SUPPORTED_RAY}.")
    (python,) = re.findall(r"^FROM python:(3\.\d+)\.\d+-", DOCKERFILE, re.MULTILINE)
    assert f">={python}" in importlib.metadata.metadata("forge-ray")["Requires-Python"].split(",")
    (image,) = {overlay.container(role)["image"] for role in overlay.pods}
    tag = image.rpartition(":")[2]
    assert tag.removesuffix("-cpu") == f"{forge_ray.__version__}-ray{ray}-py{python}"
    assert f"forge-ray:{tag} " in (CHECKOUT / "docs/kubernetes.md").read_text()
    for pod in overlay.pods.values():
        assert f"\nUSER {pod['spec']['securityContext']['runAsUser']}\n" in DOCKERFILE


def test_the_build_context_is_what_the_dockerfile_copies():
    lines = re.findall(r"^COPY (?:--\S+ )?(.+) \S+$", DOCKERFILE, re.MULTILINE)
    copied = {name for line in lines for name in line.split()}
    assert copied == set(re.findall(r"^!(.+)$", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((CHECKOUT / name).exists() for name in copied)


def test_the_run_is_stored_where_every_pod_and_every_retry_finds_it(with_job):
    job = job_of(with_job)
    pods, per_pod = with_job.groups["worker"], workers_per_pod(with_job)
    assert job.cluster.min_workers == pods["minReplicas"] * per_pod
    assert job.cluster.max_workers == pods["maxReplicas"] * per_pod
    if job.run.storage.startswith("s3://"):
        assert not any("volumes" in with_job.pods[role]["spec"] for role in with_job.groups)
        return
    claim = applied_once("once/volume.yaml")
    assert claim["metadata"] == applied_once("once/volume-one-node.yaml")["metadata"]
    for role in with_job.groups:
        (mount,), (volume,) = with_job.container(role)["volumeMounts"], with_job.pods[role]["spec"]["volumes"]
        assert job.run.storage.startswith(f"{mount['mountPath']}/")
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]


@pytest.mark.parametrize(
    ("name", "gpu_gib", "has_replicas_only"),
    [
        ("cpu", None, False),
        ("gpu", 39, True),
        ("gpu-s3", 39, True),
        ("gpu-nvlink", 79, False),
        ("standing", 39, False),
        ("standing", 22, False),
    ],
)
def test_a_pod_has_the_memory_for_the_layout_on_every_number_of_pods(name, gpu_gib, has_replicas_only):
    overlay = Overlay(name)
    job = job_of(overlay if overlay.job else Overlay("gpu"))
    if not overlay.job and gpu_gib > 24:
        job = updated(job, {"cluster.min_workers": 1})
    vocabulary = 257 if job.model.preset == "tiny" else LLAMA_3_VOCABULARY
    job = job.model_copy(update={"model": resolve_model(job.model, vocabulary)})
    store, per_pod = overlay.start_options("worker")["object_store_memory"], workers_per_pod(overlay)
    limit = int(overlay.container("worker")["resources"]["limits"]["memory"].removesuffix("Gi")) * GIB
    spec = WorkerSpec("pod", "cuda", gpu_gib * GIB) if gpu_gib else WorkerSpec("pod", "cpu", limit - store)
    replica_counts = set()
    for count in range(job.cluster.min_workers, job.cluster.max_workers + 1, per_pod):
        workers = workers_like(spec._replace(node_slots=per_pod), count)
        replicas, nodes = choose_layout(job, workers).replicas, [each.node for each in workers]
        replica_counts.add(len(replicas))
        if len(replicas) == 1:
            holders = placement(nodes, dict.fromkeys(nodes, STORE_SHARE * store), state_bytes(job) // count)
            assert [len(each) for each in holders] == [min(2, count // per_pod)] * count
            assert per_pod * snapshot_bytes(job, count, 1, count // per_pod) <= STORE_SHARE * store
        buffers = per_pod * max(staging_bytes(job, len(each.ranks), len(replicas)) for each in replicas)
        # Ray kills workers at 95% of the limit, and the processes themselves need room too.
        assert store + buffers <= 0.8 * limit
    assert (1 not in replica_counts) == has_replicas_only


def test_an_nvlink_pod_takes_a_whole_node_of_the_chosen_type():
    overlay = Overlay("gpu-nvlink")
    resources = overlay.container("worker")["resources"]
    assert resources["requests"] == resources["limits"]
    assert workers_per_pod(overlay) == 8
    assert "H100" in overlay.pods["worker"]["spec"]["nodeSelector"]["nvidia.com/gpu.product"]
    assert "nodeSelector" not in overlay.pods["head"]["spec"]


def test_no_credential_is_written_down_and_nothing_is_exposed(overlay):
    assert "runtimeEnvYAML" not in overlay.ray["spec"]
    for role in overlay.pods:
        assert not [name for name in overlay.env(role) if re.search("KEY|TOKEN|SECRET|PASSWORD", name)]
    assert [each["secretRef"]["name"] for each in overlay.container("worker")["envFrom"]] == [
        "storage-credentials"
    ]
    assert not overlay.all("Secret") + overlay.all("Ingress")
    assert not re.search(
        "LoadBalancer|NodePort|hostPort|externalIPs|enableIngress", json.dumps(overlay.objects)
    )


def test_the_network_admits_what_is_needed_and_no_more(overlay):
    head, mlflow = overlay.ports("head"), overlay.ports("mlflow")["http"]
    collective = 41234
    expected = {("head", "mlflow", mlflow), ("kuberay", "head", head["dashboard"])}
    expected |= {("submitter", "head", head["dashboard"])} if overlay.job else set()
    expected |= {("monitoring", role, overlay.ports(role)["metrics"]) for role in overlay.groups}
    listening = {
        "head": [*head.values(), collective],
        "worker": [head["metrics"], collective],
        "mlflow": [mlflow],
    }
    expected |= {
        (source, role, port)
        for source in overlay.groups
        for role in overlay.groups
        for port in listening[role]
    }
    assert expected == {
        (source, role, port)
        for source in [*overlay.pods, "kuberay", "monitoring", "default"]
        for role, ports in listening.items()
        for port in ports
        if may_connect(overlay, source, role, port)
    }


def test_the_head_finds_mlflow(overlay):
    uri, (service,) = urlsplit(overlay.env("head")["MLFLOW_TRACKING_URI"]), overlay.all("Service")
    (port,) = service["spec"]["ports"]
    assert (uri.hostname, uri.port) == (service["metadata"]["name"], port["port"])
    assert service["spec"]["selector"] == overlay.pods["mlflow"]["metadata"]["labels"]
    assert f"--port={overlay.ports('mlflow')[port['targetPort']]}" in overlay.container("mlflow")["command"]


def test_monitoring_scrapes_the_ray_pods_and_carries_the_alerts_and_the_dashboard(overlay):
    objects = {each["kind"]: each for each in monitoring()}
    assert {each["metadata"]["namespace"] for each in objects.values()} == {
        overlay.ray["metadata"]["namespace"]
    }
    monitor = objects["PodMonitor"]["spec"]
    for role in overlay.groups:
        assert matches(monitor["selector"], overlay.pods[role]["metadata"]["labels"])
        assert overlay.ports(role)[monitor["podMetricsEndpoints"][0]["port"]] == 8080  # the operator's choice
    token = {"name": overlay.cluster["authOptions"]["secretName"], "key": "auth_token"}
    assert monitor["podMetricsEndpoints"][0]["authorization"]["credentials"] == token
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((K8S / "monitoring/alerts.yaml").read_text())
    assert list(objects["ConfigMap"]["data"].values()) == [(K8S / "monitoring/dashboard.json").read_text()]
