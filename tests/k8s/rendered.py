"""The overlays as kustomize renders them."""

import subprocess
from functools import cache

import yaml

from tests.support.servers import CHECKOUT, program

K8S = CHECKOUT / "k8s"
OVERLAYS = sorted(folder.name for folder in (K8S / "overlays").iterdir())


@cache
def build(folder):
    done = subprocess.run([program("kubectl"), "kustomize", K8S / folder], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.safe_load_all(done.stdout))


def applied_once(file):
    return yaml.safe_load((K8S / file).read_text())


def monitoring():
    return [
        *build("monitoring"),
        yaml.safe_load(subprocess.check_output(K8S / "monitoring/prometheus-rule.sh")),
    ]


class Overlay:
    def __init__(self, name):
        self.objects = build(f"overlays/{name}")
        (self.ray,) = self.all("RayJob") + self.all("RayCluster")
        self.job = self.ray["spec"] if self.ray["kind"] == "RayJob" else None
        self.cluster = self.job["rayClusterSpec"] if self.job else self.ray["spec"]
        (workers,) = self.cluster["workerGroupSpecs"]
        self.groups = {"head": self.cluster["headGroupSpec"], "worker": workers}
        self.pods = {role: group["template"] for role, group in self.groups.items()}
        self.pods["mlflow"] = self.all("StatefulSet")[0]["spec"]["template"]
        if self.job:
            self.pods["submitter"] = self.job["submitterPodTemplate"]

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def container(self, role):
        (only,) = self.pods[role]["spec"]["containers"]
        return only

    def env(self, role):
        return {each["name"]: each["value"] for each in self.container(role).get("env", [])}

    def ports(self, role):
        return {each["name"]: each["containerPort"] for each in self.container(role)["ports"]}

    def start_options(self, role):
        given = self.groups[role]["rayStartParams"]
        return {name.replace("-", "_"): int(value) for name, value in given.items()}
