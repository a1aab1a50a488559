"""The Kubernetes files as data, and their containers as processes on loopback."""

import contextlib
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import yaml

from ltserve.host.ports import free_port
from tests.conftest import ROOT
from tests.harness import BIN, Server
from tests.parallel.ranks import SECRET

FOLDER = ROOT / "deploy/kubernetes"
OBJECTS = [each for path in sorted(FOLDER.glob("*.yaml")) for each in yaml.safe_load_all(path.read_text())]
SECRETS = {"api-key": "for clients", "admin-key": "for operators", "worker-secret": SECRET}
# Each Service's pods. The API server's test asks the real controllers for the same.
BACKENDS = {
    "ltserve": {"ltserve-0", "ltserve-1"},
    "ltserve-admin": {"ltserve-0"},
    "ltserve-pods": {"ltserve-0", "ltserve-1"},
    "ltserve-hosts": {"ltserve-front-0"},
    "ltserve-ranks": {"ltserve-front-0", "ltserve-follower-1"},
}


def specs(kind):
    return {each["metadata"]["name"]: each["spec"] for each in OBJECTS if each["kind"] == kind}


class Pod:
    def __init__(self, owner, index):
        template = specs("StatefulSet")[owner]["template"]
        self.name, self.spec = f"{owner}-{index}", template["spec"]
        self.labels = template["metadata"]["labels"] | {
            "statefulset.kubernetes.io/pod-name": self.name,
            "apps.kubernetes.io/pod-index": str(index),
        }
        (self.container,) = self.spec["containers"]
        self.model, *flags = self.container["args"]
        self.options = dict(flag.split("=") for flag in flags)
        self.ports = {port["name"]: port["containerPort"] for port in self.container.get("ports", [])}
        self.env = {each["name"]: self._value(each) for each in self.container["env"]}
        self.sleep = self.container["lifecycle"]["preStop"]["sleep"]["seconds"]

    def _value(self, variable):
        match variable.get("valueFrom"):
            case None:
                return variable["value"]
            case {"secretKeyRef": {"name": "ltserve", "key": key}}:
                return SECRETS[key]
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return "127.0.0.1"
            case {"fieldRef": {"fieldPath": path}}:
                return self.labels[re.fullmatch(r"metadata\.labels\['(.+)'\]", path)[1]]
        raise AssertionError(f"{self.name} takes {variable} from nowhere that we know")

    def has(self, labels):
        return labels.items() <= self.labels.items()


PODS = {
    pod.name: pod
    for owner, spec in specs("StatefulSet").items()
    for pod in (Pod(owner, spec.get("ordinals", {}).get("start", 0) + i) for i in range(spec["replicas"]))
}


class Node:
    """Does a kubelet's part. Volumes are folders, every address is loopback, and ports are free ones."""

    def __init__(self, folder, package):
        self._folder, self._package, self._ports = folder, package, defaultdict(free_port)

    def port(self, pod, number):
        return self._ports[pod.name, int(number)]

    def path(self, pod, inside):
        """Fails for a path in no volume, since the root is read-only."""
        (mount,) = [each for each in pod.container["volumeMounts"] if Path(inside).is_relative_to(each["mountPath"])]
        volume = next((each for each in pod.spec["volumes"] if each["name"] == mount["name"]), {})
        claim = volume.get("persistentVolumeClaim", {}).get("claimName", f"{mount['name']}-{pod.name}")
        (self._folder / claim).mkdir(exist_ok=True)
        return self._folder / claim / Path(inside).relative_to(mount["mountPath"])

    def probe(self, pod, server, kind):
        request = pod.container[f"{kind}Probe"]["httpGet"]
        return server.status(f"http://127.0.0.1:{self.port(pod, pod.ports[request['port']])}{request['path']}")

    @contextlib.contextmanager
    def running(self, pod):
        image = dict(re.findall(r"\b(HOME|LT_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))
        assert image.pop("LT_HOST") == "0.0.0.0"  # a kubelet probes the pod's address
        env = {name: self.path(pod, inside) for name, inside in image.items()} | pod.env
        env |= {"LT_HOST": "127.0.0.1", "PATH": os.devnull}  # and so no compiler
        front = pod
        if env.get("MASTER_ADDR", "127.0.0.1") != "127.0.0.1":
            name, service = env["MASTER_ADDR"].split(".")
            assert specs("StatefulSet")[name.rpartition("-")[0]]["serviceName"] == service
            assert specs("Service")[service]["publishNotReadyAddresses"]
            front, env["MASTER_ADDR"] = PODS[name], "127.0.0.1"
        if not (model := self.path(pod, pod.model)).exists():
            model.symlink_to(self._package)
        argv = [BIN / "lt-serve", model]
        for flag, value in pod.options.items():
            if flag.endswith("port"):
                value = self.port(front, value)
            elif value.startswith("/"):
                value = self.path(pod, value)
            argv.append(f"{flag}={value}")
        with (log := self._folder / f"{pod.name}.log").open("w") as file:
            process = subprocess.Popen(argv, stdout=file, stderr=file, env=env)
        server = Server(process, f"http://127.0.0.1:{self.port(pod, pod.ports.get('http', 0))}", log)
        try:
            yield server
        finally:
            server.http.close()
            process.kill()
            process.wait(30)
            print(server.log)  # pytest shows it if the test has failed
