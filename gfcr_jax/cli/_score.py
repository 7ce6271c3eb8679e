"""Scores the `completion` column of a file, and prints one JSON object for each row, in order.

Each has `reward` (null if the row cannot be scored), `status`, and sometimes a `detail`.

examples:
  gfcr score answers.jsonl --reward math
  gfcr score programs.jsonl --reward code
"""

import argparse
import collections
import contextlib
import importlib.util
import inspect
import itertools
import json
import logging
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gfcr_jax.errors import UserError, require
from gfcr_jax.reasoning import Completion

_log = logging.getLogger("gfcr_jax")
_BATCH_ROWS = 512
# The options that only one reward takes.
_OPTIONS = {"code": ("partial_credit", "memory_mb", "allow_unisolated"), "sql": ("databases", "as_sets")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="any file that `gfcr data` reads, with a `completion` column")
    add("--reward", required=True, metavar="NAME", help="math, code, sql, or FILE.py:FUNCTION")
    add("--prompt-column", metavar="NAME", help="the prompt's column, if not a usual name")
    add("--answer-column", metavar="NAME", help="the answer's column, if not a usual name")
    add("--completion-column", metavar="NAME", default="completion", help="the column to score")
    add("--encoding", metavar="NAME", help="the file's text encoding, such as cp1252, if it is read wrongly")
    timeout_help = "for one comparison, program, query or call of your function"
    add("--timeout", type=float, metavar="SECONDS", help=timeout_help)
    add("--memory-mb", type=int, metavar="MIB", help="code: a program's memory limit")
    add("--databases", metavar="PATH", help="sql: a SQLite file, or the folder that holds each db_id")
    for flag, text in {
        "--partial-credit": "code: give the fraction of tests passed",
        "--allow-unisolated": "code: run programs even where they cannot be kept from your files and network",
        "--as-sets": "sql: ignore the order of rows and repeats among them",
    }.items():
        add(flag, action="store_true", default=None, help=text)


def run(args: argparse.Namespace) -> None:
    from gfcr_jax.data import ImageFiles, PlacedRows
    from gfcr_jax.rewards import DEFAULT_TIMEOUT, Scorer

    # What the user's code prints must not come between the rows.
    with contextlib.redirect_stdout(sys.stderr):
        function = _reward(args)
    scorer = Scorer([function], DEFAULT_TIMEOUT if args.timeout is None else args.timeout)
    prompt, answer, completion = args.prompt_column, args.answer_column, args.completion_column
    placed = PlacedRows(
        args.file, prompt, answer, False, completion, encoding=args.encoding, images=ImageFiles()
    )
    rows = (row for _, row in placed)
    statuses: collections.Counter[str] = collections.Counter()
    scores: list[float] = []
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        columns = list(dict.fromkeys(name for row in batch for name in row))
        if not statuses:
            column = _completion_column(args, columns)
            scorer.check(columns, ())
            parameters = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
            if "completion_ids" in parameters and "completion_ids" not in columns:
                _log.warning("%s has no `completion_ids` column, so the reward gets empty lists.", args.file)
            if args.reward in ("math", "sql") and all(row["answer"] is None for row in batch):
                _log.warning(
                    "%s gives no answers. If it has them, name their column with --answer-column.", args.file
                )
        completions = [_completion(row, column) for row in batch]
        ids = [_token_ids(row.get("completion_ids")) for row in batch]
        with contextlib.redirect_stdout(sys.stderr):
            (verdicts,) = scorer.verdicts(batch, completions, ids)
        for verdict in verdicts:
            detail = {"detail": verdict.detail} if verdict.detail else {}
            print(json.dumps({"reward": verdict.reward, "status": verdict.status, **detail}))
            statuses[verdict.status] += 1
            scores += [] if verdict.reward is None else [verdict.reward]
        sys.stdout.flush()
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    mean = f"Mean reward {sum(scores) / len(scores):.4f}" if scores else "No row could be scored"
    _log.info("%s (%s).", mean, counts or "the file has none")


def _completion_column(args: argparse.Namespace, columns: list[str]) -> str:
    wanted = args.completion_column
    for column in (name for name in [wanted, *columns] if name in columns):
        if column.lower() == wanted.lower():
            return "completion" if column == "answer" else str(column)  # `answer` now holds the gold
    raise UserError(
        f"{args.file} has no `{wanted}` column; it has: {', '.join(columns)}. "
        "Name the one to score with --completion-column."
    )


def _completion(row: Mapping[str, Any], column: str) -> str:
    """Accepts text, a number, a message, or TRL's list of messages."""
    from gfcr_jax.rewards import last_text

    cell = row.get(column)
    if isinstance(cell, list | tuple) and not all(isinstance(message, Mapping) for message in cell):
        raise UserError(f"The completion {cell!r:.80} is a list. Give each completion its own row.")
    text = last_text([cell] if isinstance(cell, Mapping) else cell)
    # A run's `rollouts.jsonl` says where the chat template had opened the reasoning.
    return Completion.of(text, in_reasoning=True) if str(row.get("in_reasoning")).lower() == "true" else text


def _token_ids(cell: Any) -> list[int]:
    from gfcr_jax.data import is_missing, parse_nested

    ids = [] if is_missing(cell) else parse_nested(cell) if isinstance(cell, str) else cell
    if not (isinstance(ids, list) and all(isinstance(token, int) for token in ids)):
        raise UserError(
            f"The `completion_ids` cell {cell!r:.80} is not a list of integers. Remove the column."
        )
    return ids


def _reward(args: argparse.Namespace) -> Any:
    from gfcr_jax import rewards

    path, _, name = args.reward.rpartition(":")
    if args.reward not in ("math", "code", "sql") and not path.endswith(".py"):
        raise UserError(f"There is no reward {args.reward!r}. Give math, code, sql or FILE.py:FUNCTION.")
    options = {} if args.timeout is None else {"timeout": args.timeout}
    for owner, owned in _OPTIONS.items():
        for option in (each for each in owned if getattr(args, each) is not None):
            flag = "--" + option.replace("_", "-")
            require(args.reward == owner, f"{flag} applies only to --reward {owner}. Leave it out.")
            options[option] = getattr(args, option)
    return _load(Path(path), name) if path else getattr(rewards, name)(**options)


def _load(path: Path, name: str) -> Any:
    if not path.is_file():
        raise UserError(f"The reward's file {path} does not exist.")
    spec = importlib.util.spec_from_file_location("gfcr_reward_file", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # So that it can import the files beside it.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = "".join([f":{frame.lineno}" for frame in frames if frame.filename == spec.origin][-1:])
        raise UserError(f"Loading {path}{lines} raised {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        functions = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise UserError(f"{path} has no `{name}`. It has: {', '.join(functions) or 'no functions'}.")
    return getattr(module, name)
