"""Two methods that are not shipped, to show that probes and tasks serve more than `propose_tasks`."""

import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import core
from gfcr_jax.testing import ScriptedRun

pytestmark = pytest.mark.slow


def screening():
    """Tries each prompt once with two rollouts, and skips it for good if they agree."""

    def apply(state, pool, context):
        (flat, tried), spec = state, context.spec
        ids = tried + jnp.cumsum(spec.is_probe) - 1
        rows = spec.is_probe & (ids < spec.num_prompts)
        pool = core.start_probes(core.set_prompts(pool, rows, ids), spec, rows, wanted=2)
        candidates = pool.candidates.replace(
            allowed=pool.candidates.allowed & ~flat[pool.candidates.prompt_id]
        )
        return (flat, tried + rows.sum()), pool.replace(candidates=candidates), {}

    def observe(state, pool, context):
        rows = pool.closed & context.spec.is_probe
        return pool.by_prompt(state[0], rows, core.is_flat(pool.outcome, pool.fresh)), state[1]

    return gfcr.Transform(
        name="screening",
        phase="select",
        needs=lambda spec: gfcr.Needs(probes=4),
        init=lambda spec: (jnp.zeros(spec.num_prompts, bool), 0),
        apply=apply,
        observe=observe,
    )


def counting(phase):
    """Counts the groups that it can see, knowing nothing of probes."""

    def apply(closed, pool, context):
        return closed, pool, {"groups": pool.fresh.any(axis=1).sum()}

    return gfcr.Transform(
        name=phase,
        phase=phase,
        init=lambda spec: 0,
        apply=apply,
        observe=lambda closed, pool, context: closed + pool.closed.sum(),
    )


def test_probes_screen_prompts_and_no_other_transform_sees_them():
    phases = "prepare", "generate", "score", "drop"
    parts = list(map(counting, phases))
    table = [[1, 1, 1, 1], [1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]]
    run = ScriptedRun(screening(), *parts[:2], gfcr.generate.sync(), *parts[2:], outcomes=table, groups=2)
    _, metrics = run.step()
    assert metrics["tokens/generated"] == (2 * 4 + 4 * 2) * 3
    assert (metrics["groups/closed"], metrics["groups/dropped"], metrics["tokens/dropped"]) == (
        2,
        0,
        4 * 2 * 3,
    )
    assert [metrics[f"{phase}/groups"] for phase in phases] == [2] * 4
    assert [run.state.transforms[phase] for phase in phases] == [2] * 4
    assert run.state.history.seen.sum() == 2
    for _ in range(3):
        assert sorted(run.step()[0].prompt_id) == [1, 3]


def harder_twins():
    """Adds a variant of each prompt whose group was all correct."""

    def apply(state, pool, context):
        solved = pool.finished & pool.correct.all(axis=1)
        variants, written, _ = context.host.rewrite_prompts(
            lambda groups: [each.row | {"prompt": f"{each.prompt}!"} for each in groups], pool, solved
        )
        pool, place = core.add_tasks(pool, written, variants.own_prompt)
        lengths = context.prompts.lengths(pool.prompt_id)
        metrics = {"added": (place < 3).sum(), "prompt_tokens": lengths.sum(where=pool.finished)}
        return state, pool, metrics

    needs = gfcr.Needs(tasks=3, own_prompts=True)
    return gfcr.Transform(name="twins", phase="drop", needs=lambda spec: needs, apply=apply)


def test_added_tasks_are_drawn_and_looked_up_like_the_datas_prompts():
    run, added, trained = ScriptedRun(harder_twins(), outcomes=1, prompts=2, groups=2), [], set()
    for _ in range(8):
        batch, metrics = run.step()
        added.append(metrics["twins/added"])
        trained |= set(batch.prompt_id.tolist())
        # A scripted prompt has two tokens, and a rewritten one has one.
        assert metrics["twins/prompt_tokens"] == np.where(batch.prompt_id < 2, 2, 1).sum()
    assert (added, trained) == ([2, 1] + [0] * 6, {0, 1, 2, 3, 4})
    assert {run.state.pool.tasks.row(index)["prompt"] for index in (2, 3)} == {"p0!", "p1!"}


def test_only_one_transform_may_own_the_probes():
    proposer = gfcr.replay.propose_tasks(lambda seed, reply, rng: None)
    with pytest.raises(gfcr.UserError, match="screening and propose_tasks both ask for the probe rows"):
        ScriptedRun(screening(), proposer, outcomes=1)
