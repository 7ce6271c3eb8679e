"""Submits a Slurm batch job, on NVIDIA or AMD GPUs."""

import argparse
import re
import sysconfig
from pathlib import Path

from gfcr_jax.cluster._hardware import Hardware
from gfcr_jax.cluster._launch import Launch, positive
from gfcr_jax.cluster._shell import assignments, fill, quote, submit, words
from gfcr_jax.errors import UserError, require

_REQUEUE_SECONDS = 30  # reserved before the time limit, to requeue a job that has not saved by then
_LONGEST_WARNING = 65535  # the most seconds that sbatch's --signal accepts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--platform", choices=["cuda", "rocm"], default="cuda", help="default: cuda")
    add("--nodes", type=positive, default=1, metavar="N", help="default: 1")
    add("--gpus-per-node", type=positive, default=8, metavar="N", help="default: 8")
    add("--tasks-per-node", type=positive, metavar="N", help="default: one for each GPU")
    add("--cpus-per-task", type=positive, metavar="N", help="default: 4 for each of the task's GPUs")
    add("--time", default="04:00:00", help="limit for each restart, as sbatch writes it (default: 04:00:00)")
    add("--partition")
    add("--account")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="as in --sbatch=--mem=0; repeatable")
    add(
        "--setup", action="append", default=[], metavar="LINE", help="bash to run first, unquoted; repeatable"
    )


def hardware(args: argparse.Namespace) -> Hardware:
    tasks = args.tasks_per_node or args.gpus_per_node
    return Hardware(args.platform, args.nodes * args.gpus_per_node, args.nodes * tasks)


def launch(job: Launch, args: argparse.Namespace) -> int:
    script = fill(
        "slurm.sh",
        directives="\n#SBATCH ".join(map(_directive, _options(job, args))),
        folder=quote(Path.cwd()),
        scripts=quote(sysconfig.get_path("scripts")),
        setup="\n".join(args.setup),
        environment=assignments(job.environment()),
        max_restarts=quote(job.max_restarts),
        save_seconds=quote(_save_seconds(job, args)),
        arguments=words(job.train_arguments(job.workdir_seen_from_here())),
    )
    if job.dry_run:
        print(script, end="")
        return 0
    return submit(["sbatch"], script)


def _options(job: Launch, args: argparse.Namespace) -> list[str]:
    tasks = args.tasks_per_node or args.gpus_per_node
    require(
        args.gpus_per_node % tasks == 0,
        f"--tasks-per-node ({tasks}) must divide --gpus-per-node ({args.gpus_per_node}).",
    )
    for option in args.sbatch:
        require(
            re.match("--[a-z][a-z-]*(=|$)", option),
            f"--sbatch takes one long option, as in --sbatch=--mem=0, not {option!r}.",
        )
        require(
            option.partition("=")[0] not in ("--gpus-per-task", "--gpu-bind"),
            f"{option} hides GPUs that the tasks need to reach each other. Use --gpus-per-node.",
        )
    values = {
        "job-name": job.name,
        "nodes": args.nodes,
        "ntasks-per-node": tasks,
        "gpus-per-node": args.gpus_per_node,
        "cpus-per-task": args.cpus_per_task or 4 * args.gpus_per_node // tasks,
        "time": args.time,
        "signal": f"B:USR1@{_save_seconds(job, args) + _REQUEUE_SECONDS}",
        "output": f"{job.name}-%j.log",
        "partition": args.partition,
        "account": args.account,
    }
    return [*(f"--{name}={value}" for name, value in values.items() if value), *args.sbatch]


def _save_seconds(job: Launch, args: argparse.Namespace) -> int:
    """The time to save is at most a quarter of the time limit by default, and can be set to half."""
    limit = _seconds(args.time) or _LONGEST_WARNING  # 0 is no limit
    if args.save_seconds is None:
        return min(job.save_seconds, limit // 4)
    most = min(limit // 2, _LONGEST_WARNING - _REQUEUE_SECONDS)
    require(
        job.save_seconds <= most,
        f"--save-seconds is {job.save_seconds}, but can be at most {most} with --time {args.time!r}, so that "
        "the job trains before it is told to stop. Lower it, or raise --time.",
    )
    return job.save_seconds


def _seconds(limit: str) -> int:
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if not found:
        raise UserError(f"--time is {limit!r}, but must be like 90 (minutes), 04:00:00 or 2-00:00:00.")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _directive(option: str) -> str:
    """sbatch has quoting rules of its own, and no way to write a line break."""
    require(option.isprintable(), f"The sbatch option {option!r} holds a line break or control character.")
    name, equals, value = option.partition("=")
    if re.search(r"""[\s#"'\\]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return name + equals + value
