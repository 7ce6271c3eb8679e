"""Parses the command line and turns a user's mistake into one message and exit status 2."""

import argparse
import importlib
import logging
import os
import sys
import time
import traceback
from collections.abc import Sequence

from gfcr_jax.cluster import INTERRUPTED, LOST_PEER, failure_status
from gfcr_jax.errors import UserError

# Each module `_<name>.py` has `add_arguments(parser)` and `run(args)`, and imports anything heavy
# inside `run`, so that `--help` answers at once. Its docstring is the command's help text.
_COMMANDS = {
    "train": "Train a model, or resume a run.",
    "report": "Plot runs, browse their rollouts, and diagnose them.",
    "compare": "Sweep pipelines, settings and seeds, and report accuracy against cost.",
    "eval": "Measure accuracy, pass@k and majority vote.",
    "sample": "Answer prompts with a model or a run.",
    "check": "Validate a config and its data, compile the step, and print its memory.",
    "profile": "Measure each training prompt's difficulty, for a warm start.",
    "replay": "List a run's stored rollouts and where they came from.",
    "export": "Write a run's model as a Hugging Face folder.",
    "serve": "Serve a model or a run over JetStream's gRPC API.",
    "launch": "Train on several processes, a TPU slice, GKE or Slurm.",
    "data": "Print a data file's rows as they are understood.",
    "score": "Score the completions in a file with a reward.",
}
_LOST_PEER = (
    "Another process of this job is gone; its log may say why. A run's checkpoints are intact, and starting "
    "every process again resumes it."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="gfcr", description="RL post-training of language models in JAX.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
        )
        if argv[:1] == [name]:
            module = importlib.import_module(f"gfcr_jax.cli._{name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    args, extra = parser.parse_known_args(argv)
    if "config" in args:
        args.overrides = extra
    elif "prompts" in args and not any(each.startswith("-") for each in extra):
        args.prompts += extra  # argparse leaves over those that follow an option
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")

    log = logging.getLogger("gfcr_jax")
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # absl gives the root logger a handler, which would print each line again
    try:
        args.run(args)
    except UserError as error:
        print(f"gfcr {args.command}: {error}", file=sys.stderr)
        return _fail(2)
    except BrokenPipeError:
        # `gfcr data FILE | head` is no error. Python flushes stdout again at exit, so point it elsewhere.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return _fail(INTERRUPTED)
    except Exception as error:
        status = failure_status(error)
        if status == LOST_PEER:
            cause = str(error).partition("\n")[0][:300]
            print(f"gfcr {args.command}: {_LOST_PEER} ({cause})", file=sys.stderr)
        else:
            traceback.print_exc()
        return _fail(status)
    finally:
        log.removeHandler(handler)
        log.propagate = True
    return 0


def _fail(status: int) -> int:
    """Returns `status`, or with several processes exits at once: JAX's shutdown would wait for the others."""
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        from jax._src import distributed

        # The first process is the coordinator. Once it exits, JAX aborts the others before they can print.
        time.sleep(1 if distributed.global_state.process_id == 0 else 0)
        os._exit(status)
    return status
