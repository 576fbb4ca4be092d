"""Builds a job's Kubernetes objects: a ConfigMap of settings, and per rack a Job with a pod per host."""

import json
import re
import secrets
from pathlib import Path, PurePosixPath
from posixpath import isabs, normpath
from typing import Any

import yaml

from everstep.configs.loader import to_yaml
from everstep.configs.schema import Settings
from everstep.recovery.errors import EXIT_FINISHED, InputError

_CLIQUE_LABEL = "nvidia.com/gpu.clique"  # a node's NVLink domain
_HOST_LABEL = "kubernetes.io/hostname"
_JOB_LABEL = "everstep/job"
_RACK_LABEL = "everstep/rack"
_SETTINGS_DIRECTORY = "/etc/everstep"
_NAME_PATTERN = re.compile(r"[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?")
_GRACE_PERIOD_S = 300  # from a pod's SIGTERM to its SIGKILL
_MAX_RESTARTS = 100  # for each completion index. Evictions and preemptions count too.
_TERMINATION_LOG = "/dev/termination-log"  # the default `terminationMessagePath`
_MAX_REASON_BYTES = 4000  # the kubelet truncates a termination message to 4096 bytes

Object = dict[str, Any]


def create_manifest(settings: Settings) -> str:
    """Return the job's objects as YAML documents for `kubectl create`."""
    options = settings.kubernetes
    if not options.image or not options.claim:
        raise InputError(
            "set kubernetes.image, and set kubernetes.claim to a ReadWriteMany claim for the run directory"
        )
    _require_inside_mount("run_dir", settings.run_dir, options.mount)
    if settings.checkpoint.dir:
        _require_inside_mount("checkpoint.dir", settings.checkpoint.dir, options.mount)
    # Each submission has its own objects, because a Job can't be changed or run again.
    name = options.name or f"everstep-{secrets.token_hex(3)}"
    if not _NAME_PATTERN.fullmatch(name):
        raise InputError(f"kubernetes.name={name} may hold up to 40 small letters, digits and inner dashes")
    launch_id = f"kubernetes-{secrets.token_hex(8)}"
    objects = [
        _create_object("v1", "ConfigMap", name, name, settings, data={"settings.yaml": to_yaml(settings)})
    ]
    has_racks = settings.platform.hosts_per_rack > 1
    hosts_per_job = settings.platform.hosts_per_rack if has_racks else settings.hosts
    for rack_index, first_host in enumerate(range(0, settings.hosts, hosts_per_job)):
        rack = f"{name}-{rack_index}"
        if has_racks:
            domain = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": rack}}}
            objects.append(
                _create_object(
                    "resource.nvidia.com/v1beta1", "ComputeDomain", rack, name, settings, spec=domain
                )
            )
        host_count = min(hosts_per_job, settings.hosts - first_host)
        job_spec = _create_job_spec(settings, name, rack, host_count, launch_id)
        objects.append(_create_object("batch/v1", "Job", rack, name, settings, spec=job_spec))
    # The JSON round trip copies shared values, which YAML would otherwise write as aliases.
    return yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False, allow_unicode=True)


def _require_inside_mount(setting: str, path: str, mount: str) -> None:
    """Raise `InputError` unless `path` is a URL or is on the shared volume."""
    if "://" not in path and not (isabs(path) and PurePosixPath(normpath(path)).is_relative_to(mount)):
        raise InputError(f"{setting}={path} must be inside kubernetes.mount={mount}")


def record_job_failure(termination_log: Path, exit_code: int, reason: str) -> int:
    """Write the pod's termination message. Returns the only exit code after which it is not replaced."""
    termination_log.write_bytes(
        f"exit code {exit_code}: ".encode() + reason.encode(errors="replace")[-_MAX_REASON_BYTES:]
    )
    return EXIT_FINISHED


def _create_object(
    version: str, kind: str, name: str, job_name: str, settings: Settings, **content: Object
) -> Object:
    namespace = {"namespace": settings.kubernetes.namespace} if settings.kubernetes.namespace else {}
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {
            "name": name,
            **namespace,
            "labels": {**settings.kubernetes.labels, _JOB_LABEL: job_name},
        },
        **content,
    }


def _create_job_spec(settings: Settings, name: str, rack: str, host_count: int, launch_id: str) -> Object:
    """Return the spec of one rack's Job, in which a lost pod is replaced without affecting the others.

    There is no `podFailurePolicy`, which would require `podReplacementPolicy: Failed`: only the kubelet
    reports that phase, so a dead node's pod never reaches it. `record_job_failure` prevents futile restarts.
    """
    return {
        "completionMode": "Indexed",
        "completions": host_count,
        "parallelism": host_count,
        "backoffLimitPerIndex": _MAX_RESTARTS,
        "podReplacementPolicy": "TerminatingOrFailed",
        "template": {
            "metadata": {"labels": {_JOB_LABEL: name, _RACK_LABEL: rack}},
            "spec": _create_pod_spec(settings, name, rack, launch_id),
        },
    }


def _create_pod_spec(settings: Settings, name: str, rack: str, launch_id: str) -> Object:
    options = settings.kubernetes
    has_racks = settings.platform.hosts_per_rack > 1

    def create_affinity_term(topology: str, **labels: str) -> Object:
        return {"topologyKey": topology, "labelSelector": {"matchLabels": labels}}

    anti_affinity_terms = [create_affinity_term(_HOST_LABEL, **{_JOB_LABEL: name})]  # one pod per node
    affinity_terms = []
    if has_racks:  # each rack's pods share an NVLink domain, and no other rack's pods use it
        anti_affinity_terms.append(create_affinity_term(_CLIQUE_LABEL, **{_JOB_LABEL: name}))
        anti_affinity_terms[-1]["labelSelector"]["matchExpressions"] = [
            {"key": _RACK_LABEL, "operator": "NotIn", "values": [rack]}
        ]
        affinity_terms.append(create_affinity_term(_CLIQUE_LABEL, **{_RACK_LABEL: rack}))
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _GRACE_PERIOD_S,
        "shareProcessNamespace": True,  # so that something reaps the ranks of a torchrun that was killed
        "automountServiceAccountToken": False,
        "affinity": {
            "podAntiAffinity": {required: anti_affinity_terms},
            **({"podAffinity": {required: affinity_terms}} if affinity_terms else {}),
        },
        "resourceClaims": [{"name": "imex", "resourceClaimTemplateName": rack}] if has_racks else [],
        "volumes": [
            {"name": "shared", "persistentVolumeClaim": {"claimName": options.claim}},
            {"name": "settings", "configMap": {"name": name}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
        "containers": [_merge_overrides(_create_container(settings, launch_id), options.container)],
    }
    return dict(_merge_overrides(pod, options.pod))


def _create_container(settings: Settings, launch_id: str) -> Object:
    options = settings.kubernetes
    platform = settings.platform
    run_dir = settings.run_dir.replace("$", "$$")  # Kubernetes expands $(NAME)
    limits = {"nvidia.com/gpu": platform.gpus_per_host} if platform.gpus_per_host else {}
    security = {}
    if platform.gpus_per_host and options.rdma_resource:  # without the device, NCCL falls back to TCP
        limits[options.rdma_resource] = options.rdma_count
        # Registering memory for RDMA pins more than the container's RLIMIT_MEMLOCK allows.
        security = {"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}
    return {
        "name": "everstep",
        "image": options.image,
        "command": ["everstep", "agent", run_dir, "--name=$(NODE_NAME)"],
        "args": [
            f"--config={_SETTINGS_DIRECTORY}/settings.yaml",
            f"--launch={launch_id}",
            f"--termination-log={_TERMINATION_LOG}",
        ],
        "env": [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "workingDir": options.mount,
        **security,
        "resources": {
            "limits": limits,
            "claims": [{"name": "imex"}] if platform.hosts_per_rack > 1 else [],
        },
        "volumeMounts": [
            {"name": "shared", "mountPath": options.mount},
            {"name": "settings", "mountPath": _SETTINGS_DIRECTORY},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }


def _merge_overrides(base: Any, overrides: Any) -> Any:
    """Merge the user's `overrides` into `base`. Dicts merge, lists append, and other values replace."""
    if isinstance(base, dict) and isinstance(overrides, dict):
        return base | {key: _merge_overrides(base.get(key), value) for key, value in overrides.items()}
    return [*base, *overrides] if isinstance(base, list) and isinstance(overrides, list) else overrides
