"""Creates a Cloud TPU slice, trains on it, and deletes it. Stays running until then."""

import argparse
import importlib.metadata
import re
import signal
import subprocess
import sys
import tempfile
import time

from gfcr_jax.cluster._files import add_include_argument, files_to_send
from gfcr_jax.cluster._hardware import DEFAULT_SLICE, Hardware, TpuSlice
from gfcr_jax.cluster._launch import Launch
from gfcr_jax.cluster._processes import caught_signals, shell_status
from gfcr_jax.cluster._shell import PACKAGE, TEMPLATES, assignments, fill, quote, require_program, words
from gfcr_jax.cluster._statuses import RESTARTABLE
from gfcr_jax.errors import require

# JetStream is installed without its own requirements, which include TensorFlow. It imports these.
_FOR_JETSTREAM = ("grpcio", "prometheus-client", "shortuuid", "tiktoken")
# For buckets, the Hub's data sets and the sinks. launch/Dockerfile installs the same.
_OPTIONAL = ("gcsfs", "datasets>=4", "tensorboardX>=2.6", "wandb>=0.19")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tpu", metavar="SLICE", help=f"generation and topology (default: {DEFAULT_SLICE})")
    add("--zone")
    add("--project", help="default: gcloud's")
    add("--queued", action="store_true", help="wait in the queue for capacity")
    add("--spot", action="store_true", help="use Spot capacity, and create a new slice after a preemption")
    add("--gcloud", action="append", default=[], metavar="FLAG", help="another flag for `create`; repeatable")
    leftovers = "Each launch leaves a folder and an archive in its home folder"
    add("--existing", metavar="TPU_NAME", help=f"use this TPU of yours, which is never deleted. {leftovers}")
    add("--pip", action="append", default=[], metavar="PACKAGE", help="another to install; repeatable")
    add_include_argument(parser)


def hardware(args: argparse.Namespace) -> Hardware:
    if args.existing:
        return Hardware("tpu", None, None)
    tpu = TpuSlice.parse(args.tpu or DEFAULT_SLICE)
    return Hardware("tpu", tpu.chips, tpu.hosts)


def launch(job: Launch, args: argparse.Namespace) -> int:
    script = _script(job, args)
    if job.dry_run:
        print(script, end="")
        return 0
    require_program("gcloud")
    # A file, because an argument would show the values of --env to every user of this machine.
    with tempfile.NamedTemporaryFile("w", suffix=".sh") as file, caught_signals() as signals:
        file.write(script)
        file.flush()
        process = subprocess.Popen(["bash", file.name], stdin=subprocess.DEVNULL)
        while process.poll() is None:
            if signals:
                signals.clear()
                process.send_signal(signal.SIGTERM)
            time.sleep(0.05)
    return shell_status(process.returncode)


def _script(job: Launch, args: argparse.Namespace) -> str:
    require(
        not (args.existing and (args.tpu or args.queued or args.spot or args.gcloud)),
        "--existing creates nothing, so leave out --tpu, --queued, --spot and --gcloud.",
    )
    tpu = TpuSlice.parse(args.tpu or DEFAULT_SLICE)
    zone = job.needed(args.zone, "<ZONE>", "Give --zone, such as us-central1-a.")
    workdir = job.workdir_in_cloud()
    require(
        workdir.startswith("gs://") or (args.existing and workdir.startswith("/")),
        f"The workdir {workdir} would vanish with the slice. Give gs://BUCKET/FOLDER, "
        "or with --existing the absolute path of a mount that all hosts share.",
    )
    config, files = files_to_send(job, args.include)
    # The workers get a copy of this installation, so they run the same code and never download gfcr_jax.
    copies = {"code/gfcr_jax": PACKAGE, "worker.sh": TEMPLATES / "tpu_worker.sh"}
    if not (PACKAGE / "configs").is_dir():
        copies["code/configs"] = PACKAGE.parent / "configs"
    copies |= {f"files/{place}": source for place, source in files.items()}
    version = f"{'--runtime-version' if args.queued else '--version'}={tpu.generation.runtime_version}"
    create = [f"--accelerator-type={tpu.accelerator_type}", version, *(["--spot"] if args.spot else [])]
    return fill(
        "tpu_vm.sh",
        name=quote(job.name),
        existing=quote(args.existing or ""),
        kind="queued-resources" if args.queued else "tpu-vm",
        where=words([f"--zone={zone}", *([f"--project={args.project}"] if args.project else [])]),
        create=words([*create, *args.gcloud]),
        max_restarts=quote(job.max_restarts),
        save_seconds=quote(job.save_seconds),
        restartable=quote("|".join(map(str, RESTARTABLE))),
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        requirements=words([*_requirements(), *_OPTIONAL, *args.pip]),
        copies="\nsend ".join(words([source, place]) for place, source in copies.items()),
        environment=assignments(job.environment() | {"GFCR_DISCOVERY": "gcetpu"}),
        arguments=words(job.train_arguments(workdir, config)),
    )


def _requirements() -> list[str]:
    """Our dependencies, pinned to the installed versions. JetStream is left out: it requires TensorFlow."""
    listed = PACKAGE.parent / "requirements.txt"
    if TEMPLATES.parent != PACKAGE and listed.is_file():
        lines = listed.read_text().splitlines()
    else:
        lines = [*(importlib.metadata.requires("gfcr-jax") or []), *_FOR_JETSTREAM]
    requirements = []
    for line in lines:
        found = re.match(r"(\w[\w.-]*)(\[.*?\])?([^#]*)", line)
        if not found or found[1] == "google-jetstream" or "extra ==" in line:
            continue
        name, extras, versions = found[1], "[tpu]" if found[1] == "jax" else found[2] or "", found[3].strip()
        try:
            requirements.append(f"{name}{extras}=={importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            requirements.append(name + extras + versions)
    return requirements
