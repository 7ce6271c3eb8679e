"""`gfcr.stored_rollouts`: what a run's replay stores hold, and where it came from."""

import contextlib
import datetime
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from gfcr_jax.checkpoint import open_run, restore_stores
from gfcr_jax.core._prompts import read_record
from gfcr_jax.core._status import is_written
from gfcr_jax.errors import require
from gfcr_jax.replay._propose import ProposerState, Provenance
from gfcr_jax.replay._skills import Skills
from gfcr_jax.replay._store import Store
from gfcr_jax.training._job import Job


def stored_rollouts(config: ConfigDict, workdir: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """What the replay transforms hold in a run's newest checkpoint. `config` must be the run's.

    Yields:
        `store` (the transform's name), `prompt_id`, `prompt`, the `step` that stored the entry, and that
        step's `time`. A rollout adds its `id`, the `policy_versions` that wrote it, the verifier's `score`,
        `outcome` and `correct`, `reuses`, `length` and `completion`; once its tokens are overwritten it has
        no completion or versions. A skill adds `id`, `reuses`, the `success_rate` of the groups that were
        shown it, `length` and `completion`. A proposed task adds its `answer`, the `seed_prompt_id` that it
        was made from, and the `policy_versions` and `success_rate` of its trial.
    """
    job = Job(config)
    folder, identity, checkpoint = open_run(workdir, "rollouts")
    require(
        identity.data_fingerprint == job.data_fingerprint,
        f"{folder.path} holds a run with other training prompts. Give the config and flags that it ran with.",
    )
    prompts = job.training_set(identity.left_out)
    with contextlib.closing(job.trainer(prompts)) as trainer:
        transforms, tasks = restore_stores(checkpoint, jax.jit(trainer.collector.init)(jax.random.key(0)))
    records = [] if tasks is None else list(np.asarray(tasks.prompts.record)[: int(tasks.count)])
    proposed = [read_record(record)["row"] for record in records]
    times = {row["step"]: row.get("time") for row in folder.metrics}

    readers: dict[type, Callable[[Any], Iterator[dict[str, Any]]]] = {
        Store: lambda store: _rollouts(store, job.tokenizer),
        Skills: lambda skills: _skills(skills, job.tokenizer),
        ProposerState: lambda state: _tasks(state.kept, proposed, len(prompts)),
    }
    stores = [
        (name, readers[type(part)](jax.device_get(part)))
        for name, state in transforms.items()
        for part in jax.tree.leaves(state, is_leaf=lambda node: type(node) in readers)
        if type(part) in readers
    ]
    require(stores, "This pipeline has no replay transform, so it stores nothing. Try `ar3po` or `repo`.")
    for name, found in stores:
        for entry in found:
            index, seconds = entry["prompt_id"], times.get(entry["step"])
            row = prompts.rows([index])[0] if index < len(prompts) else proposed[index - len(prompts)]
            time = seconds and datetime.datetime.fromtimestamp(seconds, datetime.UTC)
            yield {
                "store": name,
                "prompt_id": index,
                "prompt": row["prompt"],
                "step": entry["step"],
                "time": time and time.isoformat(timespec="seconds"),
            } | entry


def _rollouts(store: Any, tokenizer: Any) -> Iterator[dict[str, Any]]:
    for at in zip(*np.nonzero(store.entries["source_step"]), strict=True):
        entry = {field: column[at].item() for field, column in store.entries.items()}
        places = (store.start[at] + np.arange(entry["length"] * store.live[at])) % store.capacity
        sampled = np.asarray(is_written(store.ring["origin"][places]))
        tokens = store.ring["tokens"][places].tolist()
        yield {
            "prompt_id": int(at[0]),
            "id": entry["id"],
            "step": entry["source_step"],
            "policy_versions": np.unique(store.ring["version"][places[sampled]]).tolist(),
            **{key: entry[key] if math.isfinite(entry[key]) else None for key in ("score", "outcome")},
            **{key: entry[key] for key in ("correct", "reuses", "length")},
            "completion": tokenizer.decode([tokens])[0] if tokens else None,
        }


def _skills(skills: Skills, tokenizer: Any) -> Iterator[dict[str, Any]]:
    for at in np.flatnonzero(skills.prompt_id >= 0):
        uses, length = int(skills.uses[at]), int(skills.length[at])
        yield {
            "prompt_id": int(skills.prompt_id[at]),
            "id": int(skills.id[at]),
            "step": int(skills.step[at]),
            "reuses": uses,
            "success_rate": float(skills.successes[at]) / uses if uses else None,
            "length": length,
            "completion": tokenizer.decode([skills.tokens[at, :length].tolist()])[0],
        }


def _tasks(kept: Provenance, rows: list[dict[str, Any]], first_id: int) -> Iterator[dict[str, Any]]:
    for at, row in enumerate(rows):
        yield {
            "prompt_id": first_id + at,
            "step": int(kept.step[at]),
            "answer": row["answer"],
            "seed_prompt_id": int(kept.seed[at]),
            "policy_versions": [int(kept.version[at])],
            "success_rate": float(kept.success_rate[at]),
        }
