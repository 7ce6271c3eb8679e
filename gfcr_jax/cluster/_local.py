"""Runs several processes on this machine, connected over loopback."""

import argparse
import logging
import os
import socket
import sys
from pathlib import Path

from gfcr_jax.cluster._hardware import Hardware
from gfcr_jax.cluster._launch import Launch, positive
from gfcr_jax.cluster._membership import LOOPBACK
from gfcr_jax.cluster._processes import caught_signals, run_together
from gfcr_jax.cluster._shell import PACKAGE, assignments, words
from gfcr_jax.cluster._statuses import PREEMPTED

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--processes", type=positive, default=2, metavar="N", help="default: 2")
    add("--platform", choices=["cpu", "cuda", "rocm"], default="cpu", help="default: cpu")
    add("--devices-per-process", type=positive, default=1, metavar="N", help="GPUs, or virtual CPU devices")


def hardware(args: argparse.Namespace) -> Hardware:
    return Hardware(args.platform, args.processes * args.devices_per_process, args.processes)


def launch(job: Launch, args: argparse.Namespace) -> int:
    # -P keeps the user's files from shadowing libraries, but a checkout may need its own folder.
    python = [sys.executable] if Path.cwd() == PACKAGE.parent else [sys.executable, "-P"]
    command = [*python, "-m", "gfcr_jax", *job.train_arguments(job.workdir_seen_from_here())]
    if job.dry_run:
        for env in _environments(job, args):
            print(f"{assignments(env)} {words(command)} &")
        print("wait")
        return 0
    with caught_signals() as signals:
        for restart in range(job.max_restarts + 1):
            if restart:
                _log.info("The run saved and stopped. Restart %d of %d.", restart, job.max_restarts)
            status = run_together(command, _environments(job, args), signals, job.save_seconds)
            if status != PREEMPTED or signals:
                break
    return status


def _environments(job: Launch, args: argparse.Namespace) -> list[dict[str, str]]:
    each = args.devices_per_process
    shared = job.environment()
    shared |= {"GFCR_COORDINATOR": f"{LOOPBACK}:{_free_port()}", "GFCR_PROCESSES": str(args.processes)}
    if args.platform == "cpu":
        shared |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(each)}
    else:
        shared.setdefault("NCCL_SOCKET_IFNAME", os.environ.get("NCCL_SOCKET_IFNAME", "lo"))
    environments = [shared | {"GFCR_PROCESS_ID": str(index)} for index in range(args.processes)]
    if args.platform != "cpu":
        for index, env in enumerate(environments):
            env["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(index * each, (index + 1) * each)))
    return environments


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]
