"""A submitted job on a real API server, scheduler and Job controller. Its nodes are only records.

`make test-kubernetes` runs this, as root. COMPUTE_DOMAIN_CRD may name the file of NVIDIA's definition.
"""

import json
import os
import secrets
import subprocess
from collections import Counter
from pathlib import Path

import namespaces
import pytest
from harness import EVERSTEP, ROOT, wait_until

TOOLS = ROOT / "build/kubernetes/bin"
CLIQUE = "nvidia.com/gpu.clique"
ANY_COMPUTE_DOMAIN = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: computedomains.resource.nvidia.com}
spec:
  group: resource.nvidia.com
  scope: Namespaced
  names: {kind: ComputeDomain, plural: computedomains}
  versions:
  - {name: v1beta1, served: true, storage: true,
     schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
"""


class ControlPlane:
    def __init__(self, directory):
        self.directory, self.network, self.daemons = directory, namespaces.Network(1), []
        self._host, token = self.network.hosts[0], secrets.token_hex()
        (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
        server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "a", "cluster": server}],
            "users": [{"name": "a", "user": {"token": token}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        }
        (directory / "config").write_text(json.dumps(config))
        self._environment = os.environ | {
            "KUBECONFIG": str(directory / "config"),
            "PATH": f"{TOOLS}:{os.environ['PATH']}",
            "HOME": str(directory),
        }

    def start(self):
        self.run("openssl", "genrsa", "-out", "key")
        self._start_daemon("etcd")
        self._start_daemon(
            "kube-apiserver",
            *["--etcd-servers=http://127.0.0.1:2379", "--cert-dir=.", "--token-auth-file=tokens"],
            *["--service-account-key-file=key", "--service-account-signing-key-file=key"],
            *["--service-account-issuer=test", f"--advertise-address={self._host.address}"],
            "--disable-admission-plugins=TaintNodesByCondition",
            "--default-unreachable-toleration-seconds=1",
        )
        wait_until(lambda: self.run("kubectl", "get", "--raw=/readyz", check=False) == "ok", "the API server")
        for name, *options in (
            ["kube-scheduler"],
            ["kube-controller-manager", "--controllers=*,-nodelifecycle"],
        ):
            self._start_daemon(
                name, "--kubeconfig=config", "--leader-elect=false", "--secure-port=0", *options
            )

    def run(self, *command, text=None, check=True):
        result = subprocess.run(
            [*self._host.prefix, *map(str, command)],
            input=text,
            env=self._environment,
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def create(self, version, kind, metadata, **content):
        self.run(
            "kubectl",
            "create",
            "-f-",
            text=json.dumps({"apiVersion": version, "kind": kind, "metadata": metadata, **content}),
        )

    def get(self, kind):
        return json.loads(self.run("kubectl", "get", kind, "-ojson"))["items"]

    def close(self):
        for daemon in self.daemons:
            daemon.kill()
            daemon.wait()
        self.network.close()

    def _start_daemon(self, *command):
        with (self.directory / f"{command[0]}.log").open("w") as log:
            self.daemons.append(
                subprocess.Popen(
                    [*self._host.prefix, *command],
                    env=self._environment,
                    cwd=self.directory,
                    stdout=log,
                    stderr=log,
                )
            )


@pytest.fixture
def plane(tmp_path):
    control_plane = ControlPlane(tmp_path)
    try:
        control_plane.start()
        yield control_plane
    finally:
        control_plane.close()


def submit_job(plane, hosts_per_rack):
    """On four racks of three nodes. The nodes of rack `a` have no RDMA device."""
    crd = os.environ.get("COMPUTE_DOMAIN_CRD")
    plane.run("kubectl", "create", "-f-", text=Path(crd).read_text() if crd else ANY_COMPUTE_DOMAIN)
    plane.run("kubectl", "wait", "--for=condition=established", "crd", "--all")
    for name in (f"{rack}{number}" for number in range(3) for rack in "abcd"):
        labels = {CLIQUE: name[0], "kubernetes.io/hostname": name}
        capacity = {"nvidia.com/gpu": 4, "pods": 9, "rdma/rdma_shared_device_a": 0 if name[0] == "a" else 63}
        plane.create("v1", "Node", {"name": name, "labels": labels}, status={"capacity": capacity})
    bound = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    plane.create(
        "v1",
        "PersistentVolume",
        {"name": "a"},
        spec=bound | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/a"}},
    )
    plane.create(
        "v1",
        "PersistentVolumeClaim",
        {"name": "a"},
        spec=bound | {"resources": {"requests": {"storage": "1Gi"}}},
    )

    settings = [
        "platform=gb200",
        f"platform.hosts_per_rack={hosts_per_rack}",
        "platform.spare_hosts=1",
        "script=train.py",
        "run_dir=/shared/a",
    ]
    plane.run(EVERSTEP, "submit", "kubernetes", *settings, "kubernetes.image=example", "kubernetes.claim=a")
    for domain in plane.get("computedomains"):  # as NVIDIA's driver would
        template = domain["spec"]["channel"]["resourceClaimTemplate"]
        plane.create("resource.k8s.io/v1", "ResourceClaimTemplate", template, spec={"spec": {}})


def wait_for_scheduled_pods(plane, count):
    def get_scheduled_pods():
        pods = [pod for pod in plane.get("pods") if "nodeName" in pod["spec"]]
        return len(pods) == count and pods

    return wait_until(get_scheduled_pods, f"{count} pods on nodes")


def wait_for_replacement(plane, pods):
    names = {pod["metadata"]["name"] for pod in pods}
    (replacement,) = [
        pod for pod in wait_for_scheduled_pods(plane, len(pods) + 1) if pod["metadata"]["name"] not in names
    ]
    return replacement


def set_pod_status(plane, pod, phase, state):
    """As the kubelet would."""
    status = json.dumps(
        {"status": {"phase": phase, "containerStatuses": [{"name": "everstep", "state": state}]}}
    )
    plane.run("kubectl", "patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", status)


def test_jobs_take_rdma_racks_and_only_failed_pods_are_replaced(plane):
    submit_job(plane, hosts_per_rack=3)
    pods = wait_for_scheduled_pods(plane, 9)
    racks = Counter((pod["metadata"]["labels"]["job-name"], pod["spec"]["nodeName"][0]) for pod in pods)
    assert list(racks.values()) == [3, 3, 3] and {rack for _, rack in racks} == set("bcd")
    set_pod_status(plane, pods[0], "Succeeded", {"terminated": {"exitCode": 0}})
    set_pod_status(plane, pods[1], "Failed", {"terminated": {"exitCode": 75}})
    replacement = wait_for_replacement(plane, pods)
    assert replacement["metadata"]["generateName"] == pods[1]["metadata"]["generateName"]
    assert replacement["spec"]["nodeName"][0] == pods[1]["spec"]["nodeName"][0]
    assert [job["status"].get("completedIndexes") for job in plane.get("jobs")] == ["0", None, None]


def test_a_terminating_pod_of_a_dead_node_is_replaced_in_its_rack(plane):
    submit_job(plane, hosts_per_rack=2)
    pods = wait_for_scheduled_pods(plane, 6)
    lost, node = pods[0], pods[0]["spec"]["nodeName"]
    set_pod_status(plane, lost, "Running", {"running": {}})
    # As the node lifecycle controller would. The taint eviction controller then deletes the pod.
    taints = [f"node.kubernetes.io/unreachable:{effect}" for effect in ("NoSchedule", "NoExecute")]
    plane.run("kubectl", "taint", "node", node, *taints)
    replacement = wait_for_replacement(plane, pods)
    assert replacement["metadata"]["generateName"] == lost["metadata"]["generateName"]
    assert replacement["spec"]["nodeName"] != node and replacement["spec"]["nodeName"][0] == node[0]
    (terminating,) = [pod for pod in plane.get("pods") if "deletionTimestamp" in pod["metadata"]]
    assert (terminating["spec"]["nodeName"], terminating["status"]["phase"]) == (node, "Running")
