"""Creates a JobSet on Google Kubernetes Engine, on a TPU slice or on GPU nodes."""

import argparse
import base64
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from gfcr_jax.cluster._files import add_include_argument, files_to_send
from gfcr_jax.cluster._hardware import DEFAULT_SLICE, Hardware, TpuSlice
from gfcr_jax.cluster._launch import Launch, positive
from gfcr_jax.cluster._shell import submit
from gfcr_jax.cluster._statuses import RESTARTABLE
from gfcr_jax.errors import require

_log = logging.getLogger(__name__)
_Object = dict[str, Any]
_CREATE = ["kubectl", "create", "-f", "-"]  # unlike `apply`, this never changes an object that exists
_JOB_FOLDER = "/job"
_CONFIG_MAP_BYTES = 1_000_000


class _Placement(NamedTuple):
    pods: int
    selector: dict[str, str]
    limits: dict[str, int]
    env: list[_Object]
    annotations: dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--image", help="built from launch/Dockerfile, in a registry that the cluster can read")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--tpu", default=DEFAULT_SLICE, metavar="SLICE", help=f"default: {DEFAULT_SLICE}")
    kind.add_argument("--gpu", metavar="TYPE", help="GKE's name for it, such as nvidia-h100-80gb")
    add("--nodes", type=positive, metavar="N", help="with --gpu (default: 1)")
    add("--gpus-per-node", type=positive, metavar="N", help="with --gpu (default: 8)")
    add("--spot", action="store_true", help="run on Spot nodes")
    add("--namespace", help="default: kubectl's")
    add("--service-account", metavar="NAME", help="a Kubernetes account that may write to the workdir")
    add("--secret", action="append", default=[], metavar="NAME", help="a Secret of variables; repeatable")
    add("--volume", action="append", default=[], metavar="CLAIM:PATH", help="a claim to mount; repeatable")
    add("--sandbox", action="store_true", help="lift AppArmor and seccomp, so that code can be isolated")
    add_include_argument(parser)


def hardware(args: argparse.Namespace) -> Hardware:
    if args.gpu:
        return Hardware("cuda", (args.nodes or 1) * (args.gpus_per_node or 8), args.nodes or 1)
    tpu = TpuSlice.parse(args.tpu)
    return Hardware("tpu", tpu.chips, tpu.hosts)


def launch(job: Launch, args: argparse.Namespace) -> int:
    if job.sandboxed and not args.sandbox:
        _check_without_sandbox(job.sandboxed)
    config, files = files_to_send(job, args.include)
    contents = _contents(files)
    metadata = {"name": job.name} | ({"namespace": args.namespace} if args.namespace else {})
    placement = _gpus(job, args) if args.gpu else _tpus(job, args)
    pod = _pod(job, args, placement, config, list(contents))
    objects = [_config_map(metadata, list(contents.values()))] if contents else []
    objects.append(_job_set(metadata, job, placement, pod))
    manifests = [yaml.dump(each, Dumper=_Dumper, sort_keys=False, width=math.inf) for each in objects]
    if job.dry_run:
        print(f"# `gfcr launch gke` feeds each object to: {' '.join(_CREATE)}")
        print("---\n".join(manifests), end="")
        return 0
    # One at a time, or kubectl would go on to start the job with an earlier launch's files.
    for manifest in manifests:
        if status := submit(_CREATE, manifest):
            _log.error("If an earlier launch holds the name, delete it or choose another --name.")
            return status
    return 0


def _check_without_sandbox(uses: Mapping[str, bool]) -> None:
    problem = (
        f"The config runs the model's programs ({', '.join(uses)}), which cannot be isolated under GKE's "
        "default AppArmor profile. Add --sandbox, which lifts AppArmor and seccomp from this job's container."
    )
    require(not any(uses.values()), problem)
    _log.warning("%s Until then, allow_unisolated lets the programs use the job's credentials.", problem)


def _tpus(job: Launch, args: argparse.Namespace) -> _Placement:
    require(
        args.nodes is None and args.gpus_per_node is None,
        "--nodes and --gpus-per-node go with --gpu TYPE. A TPU slice's size is in --tpu.",
    )
    tpu = TpuSlice.parse(args.tpu)
    env = job.environment()
    annotations = {}
    if tpu.hosts > 1:
        env["GFCR_DISCOVERY"] = "gketpu"
        # A slice is a node pool, and all the pods must land in the same one.
        annotations["alpha.jobset.sigs.k8s.io/exclusive-topology"] = "cloud.google.com/gke-nodepool"
    selector = {
        "cloud.google.com/gke-tpu-accelerator": tpu.generation.gke_label,
        "cloud.google.com/gke-tpu-topology": tpu.topology,
    }
    return _Placement(tpu.hosts, selector, {"google.com/tpu": tpu.chips // tpu.hosts}, _env(env), annotations)


def _gpus(job: Launch, args: argparse.Namespace) -> _Placement:
    nodes, gpus = args.nodes or 1, args.gpus_per_node or 8
    # JobSet gives each pod a DNS name, so they find each other with no access to the Kubernetes API.
    env = job.environment()
    env |= {"GFCR_COORDINATOR": f"{job.name}-workers-0-0.{job.name}:8476", "GFCR_PROCESSES": str(nodes)}
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    variables = [*_env(env), {"name": "GFCR_PROCESS_ID", "valueFrom": index}]
    selector = {"cloud.google.com/gke-accelerator": args.gpu}
    return _Placement(nodes, selector, {"nvidia.com/gpu": gpus}, variables, {})


def _pod(
    job: Launch, args: argparse.Namespace, placement: _Placement, config: str, paths: list[str]
) -> _Object:
    claims = _claims(args.volume)
    workdir = job.workdir_in_cloud()
    require(
        workdir.startswith("gs://") or any(PurePosixPath(workdir).is_relative_to(path) for path in claims),
        f"The workdir {workdir} would vanish with its pod. Give gs://BUCKET/FOLDER, or a path in a --volume.",
    )
    # NCCL needs more shared memory than a container starts with.
    volumes: dict[str, _Object] = {"/dev/shm": {"emptyDir": {"medium": "Memory"}}}
    volumes |= {path: {"persistentVolumeClaim": {"claimName": claim}} for path, claim in claims.items()}
    if paths:
        items = [{"key": f"file-{index}", "path": path} for index, path in enumerate(paths)]
        volumes[_JOB_FOLDER] = {"configMap": {"name": job.name, "items": items}}
    container = {
        "name": "train",
        "image": job.needed(args.image, "<IMAGE>", "Give --image, built from launch/Dockerfile."),
        "workingDir": _JOB_FOLDER,
        "command": ["gfcr", *map(_literal, job.train_arguments(workdir, config))],
        "env": placement.env,
        "envFrom": [{"secretRef": {"name": name}} for name in args.secret],
        "resources": {"limits": placement.limits},
        "volumeMounts": [{"name": f"volume-{i}", "mountPath": path} for i, path in enumerate(volumes)],
    }
    if args.sandbox:
        # GKE's AppArmor profile forbids mounts, and the default seccomp filter forbids new namespaces. The
        # sandbox makes both inside a user namespace, so the container needs no further capability.
        container["securityContext"] = {
            "appArmorProfile": {"type": "Unconfined"},
            "seccompProfile": {"type": "Unconfined"},
        }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": job.save_seconds,
        # Otherwise the trainer is process 1, which ignores its own SIGABRT and exits with a fatal status.
        "shareProcessNamespace": True,
        "nodeSelector": placement.selector,
        "containers": [container],
        "volumes": [{"name": f"volume-{i}", **source} for i, source in enumerate(volumes.values())],
    }
    if args.spot:
        spot = "cloud.google.com/gke-spot"
        pod["nodeSelector"] = placement.selector | {spot: "true"}
        pod["tolerations"] = [{"key": spot, "operator": "Exists", "effect": "NoSchedule"}]
    if args.service_account:
        pod["serviceAccountName"] = args.service_account
    return pod


def _job_set(metadata: _Object, job: Launch, placement: _Placement, pod: _Object) -> _Object:
    # Any failed pod fails the Job. Only a Job failed by the second rule ends the JobSet; others restart it.
    pod_rules = [
        {"action": "Count", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": list(RESTARTABLE)}},
    ]
    workers = {
        "completionMode": "Indexed",
        "parallelism": placement.pods,
        "completions": placement.pods,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": pod_rules},
        "template": {"spec": pod},
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata | {"annotations": placement.annotations},
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {
                "maxRestarts": job.max_restarts,
                "rules": [{"action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}],
            },
            "replicatedJobs": [{"name": "workers", "replicas": 1, "template": {"spec": workers}}],
        },
    }


def _claims(volumes: Sequence[str]) -> dict[str, str]:
    for volume in volumes:
        require(re.match("[^:]+:/", volume), f"--volume takes CLAIM:/PATH, not {volume!r}.")
    return {path: claim for claim, path in (volume.split(":", 1) for volume in volumes)}


def _contents(files: Mapping[str, Path]) -> dict[str, bytes]:
    found = {
        str(place / path.relative_to(source)): path
        for place, source in files.items()
        for path in (sorted(source.rglob("*")) if source.is_dir() else [source])
        if path.is_file() and "__pycache__" not in path.parts
    }
    sizes = {place: path.stat().st_size for place, path in found.items()}
    largest = max(sizes, key=sizes.__getitem__, default="")
    require(
        sum(sizes.values()) <= _CONFIG_MAP_BYTES,
        f"The files come to {sum(sizes.values()):,} bytes (the largest is {largest}), and a ConfigMap "
        f"holds {_CONFIG_MAP_BYTES:,}. Put data on a --volume or in the image, and give its path there.",
    )
    return {place: path.read_bytes() for place, path in found.items()}


def _config_map(metadata: _Object, contents: Sequence[bytes]) -> _Object:
    config_map: _Object = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
    for index, content in enumerate(contents):
        try:
            field, text = "data", content.decode()
        except UnicodeDecodeError:
            field, text = "binaryData", base64.b64encode(content).decode()
        config_map.setdefault(field, {})[f"file-{index}"] = text
    return config_map


def _env(env: Mapping[str, str]) -> list[_Object]:
    return [{"name": name, "value": _literal(value)} for name, value in env.items()]


def _literal(text: str) -> str:
    """In commands and variables, Kubernetes expands `$(NAME)` and reduces `$$` to `$`."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    def represent_data(self, data: Any) -> yaml.Node:
        # kubectl reads more bare words as booleans and numbers than PyYAML does, such as `y` and `1e3`.
        if isinstance(data, str) and not re.fullmatch(r"[A-Za-z/][\w./-]+", data):
            return yaml.ScalarNode("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)
