"""Rebuilds a task's base model: `python benchmarks/testbed/rebuild.py TASK OUT`."""

import argparse
import importlib
from pathlib import Path

import numpy as np
from task import END, EOS, START

from gfcr_jax import models
from gfcr_jax.quickstart.pretraining import pretrain, save_tokenizer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("route", "execute", "sort"))
    parser.add_argument("out", type=Path, help="a new folder")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists")
    task, rng = importlib.import_module(args.task).TASK, np.random.default_rng(2)
    words = [f"{word} " for word in task.words]
    ids = {token: index for index, token in enumerate([EOS, START, END, *words])}

    def draw_turns() -> list[list[int]]:
        prompt, response = ([ids[f"{word} "] for word in turn] for turn in task.draw_demonstration(rng))
        return [[*prompt, ids[START]], [*response, ids[END], ids[EOS]]]

    sizes = {"vocab_size": len(ids), "mlp_size": 128, "width": task.demonstration_tokens}
    models.save(pretrain(draw_turns, task.pretraining, **sizes, seed=0), args.out)
    save_tokenizer(args.out, ids, EOS, words=words)
