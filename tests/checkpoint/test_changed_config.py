"""What a resumed run keeps of a checkpoint that was made for other sizes, transforms or optimiser."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest

import gfcr_jax as gfcr
from gfcr_jax.checkpoint._arrays import flatten
from gfcr_jax.checkpoint._checkpoints import Checkpoints
from gfcr_jax.checkpoint._restore import items_of, restore, restore_stores
from gfcr_jax.core import History, Needs, Spec
from gfcr_jax.step._collector import Collector
from gfcr_jax.step._program import State
from gfcr_jax.storage import locate
from gfcr_jax.training._method import build_optimizer
from tests.checkpoint.paged import tiny_core

PROMPTS = 5
SAVED, FRESH = 3, 0  # what every array holds; 3 is also the status of a ready group


def stateful(name, size=2, **fields):
    return gfcr.Transform(name=name, init=lambda spec: {"table": np.zeros(size, np.float32)}, **fields)


def state(value, parts=None, *, tokens=4, engine=(), width=3, tasks=PROMPTS, prompt=4, **optimizer):
    """A state, with the spec and the decode core that it is for."""
    settings = gfcr.default_config().optimizer
    settings.update(optimizer)
    sizes = {"batch_groups": 2, "group_size": 2, "max_prompt_tokens": prompt, "max_new_tokens": tokens}
    chain = gfcr.chain(*parts or [stateful("a"), stateful("a.b")])
    spec = Spec(steps=9, num_prompts=PROMPTS, **sizes).meeting(chain.needs)
    collector = Collector(chain, spec, temperature=1.0, max_groups=8)
    core = tiny_core(groups=spec.rows, members=2, max_length=prompt + tokens, **dict(engine))

    def shapes():
        params, count = {"w": np.zeros(width, np.float32)}, np.int32(0)
        return State(
            params=params,
            opt_state=build_optimizer(settings).init(params),
            rollouts=collector.init(jax.random.key(0)).replace(history=History.empty(tasks)),
            kv=core.empty(),
            key=np.zeros(2, np.uint32),
            step=count,
            version=count,
        )

    filled = jax.tree.map(lambda x: jax.device_put(np.full(x.shape, value, x.dtype)), jax.eval_shape(shapes))
    return filled, spec, core


def proposing(value, **sizes):
    """A state with places for four tasks."""
    proposer = stateful("a", needs=lambda spec: Needs(tasks=4, own_prompts=True))
    return state(value, [proposer], tasks=PROMPTS + 4, **sizes)


def saved(folder, run):
    state, _, core = run
    checkpoints = Checkpoints(locate(folder))
    checkpoints.save(SAVED, items_of(state, core), {})
    checkpoints.wait()
    return checkpoints.open()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("checkpoints"), state(SAVED))


@pytest.fixture(scope="module")
def with_tasks(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("checkpoints"), proposing(SAVED))


def resumed(checkpoint, fresh):
    """The paths of the arrays that were not restored, and the message."""
    restored, let_go = restore(checkpoint, *fresh, None)
    kv, core = restored.kv, fresh[2]
    last_held = core.kernel.read(kv.pages[-1], kv.table[:, 0], np.full(len(kv.table), SAVED - 1))
    held = np.concatenate([np.ravel(x) for x in (*last_held, kv.computed, kv.version, kv.serial, kv.tokens)])
    arrays = jax.device_get(flatten(restored.replace(kv=held)))
    return {path for path, array in arrays.items() if (array != array.dtype.type(SAVED)).any()}, let_go


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.1, "warmup_updates": 5, "max_grad_norm": 0.0},
        {"learning_rate": optax.cosine_decay_schedule(0.1, 10)},
        {"algorithm": "adamw"},
    ],
)
def test_a_harmless_change_keeps_everything_and_a_new_schedule_starts_part_way(checkpoint, change):
    assert resumed(checkpoint, state(FRESH, **change)) == (set(), [])


def test_another_optimiser_starts_afresh(checkpoint):
    blank, (message,) = resumed(checkpoint, state(FRESH, algorithm="lion"))
    assert blank == {"opt_state.1.0.count", "opt_state.1.0.mu.w", "opt_state.2.count"}
    assert "the optimiser's state" in message


def test_transform_states_go_by_name_and_shape(checkpoint):
    blank, let_go = resumed(checkpoint, state(FRESH, [stateful("new"), stateful("a")]))
    assert blank == {"rollouts.transforms.new.table"}
    assert let_go == ["the state of a.b, which has left the pipeline"]
    blank, let_go = resumed(checkpoint, state(FRESH, [stateful("a.b"), stateful("a", size=3)]))
    assert blank == {"rollouts.transforms.a.table"}
    assert let_go == ["the state of a, whose sizes have changed"]


def test_a_pool_of_another_size_goes_with_its_kv_but_ids_stay_unique(checkpoint):
    fresh = state(FRESH, tokens=5)
    pool = {f"rollouts.pool.{path}" for path in flatten(fresh[0].rollouts.pool)}
    blank, let_go = resumed(checkpoint, fresh)
    assert blank == pool - {"rollouts.pool.next_id"} | {"kv"}
    assert let_go == ["2 unfinished or waiting group(s), since the pool's sizes have changed"]


@pytest.mark.parametrize("engine", [{"slots": 3}, {"page_limit": 1}, {"page_size": 8}])
def test_kv_outlasts_other_slots_and_pages(checkpoint, engine):
    assert resumed(checkpoint, state(FRESH, engine=engine)) == (set(), [])


def test_kv_of_another_dtype_goes_alone(checkpoint):
    blank, (message,) = resumed(checkpoint, state(FRESH, engine={"dtype": np.float16}))
    assert blank == {"kv"}
    assert "the KV" in message


def test_an_array_that_an_older_pool_lacks_takes_its_blank_value(checkpoint):
    layout = checkpoint.manifest.layout
    older = {path: form for path, form in layout["rollouts"].items() if path != "pool.reuses"}
    manifest = dataclasses.replace(checkpoint.manifest, layout=layout | {"rollouts": older})
    parts = [stateful("a", columns=lambda spec: {"mark": np.int32(0)}), stateful("a.b")]
    blank, let_go = resumed(dataclasses.replace(checkpoint, manifest=manifest), state(FRESH, parts))
    assert (blank, let_go) == ({"rollouts.pool.reuses", "rollouts.pool.columns.mark"}, [])


def test_the_history_of_the_data_outlasts_a_change_in_the_number_of_proposed_tasks(checkpoint):
    restored, _ = restore(checkpoint, *state(FRESH, tasks=PROMPTS + 2), None)
    assert restored.rollouts.history.samples.tolist() == [SAVED] * PROMPTS + [FRESH] * 2


def test_proposed_tasks_outlast_a_pool_of_another_size(with_tasks):
    assert resumed(with_tasks, proposing(FRESH)) == (set(), [])
    blank, let_go = resumed(with_tasks, proposing(FRESH, tokens=5))
    assert not [path for path in blank if re.search(r"\.(tasks|history|transforms)\.", path)]
    assert let_go == ["2 unfinished or waiting group(s), since the pool's sizes have changed"]


def test_tasks_that_no_longer_fit_take_along_what_is_known_of_them(with_tasks):
    restored, let_go = restore(with_tasks, *proposing(FRESH, prompt=6), None)
    assert restored.rollouts.pool.tasks.count == FRESH
    assert restored.rollouts.history.samples.tolist() == [SAVED] * PROMPTS + [FRESH] * 4
    assert restored.rollouts.transforms["a"]["table"].tolist() == [FRESH] * 2
    assert let_go[:2] == [
        "3 proposed task(s), since the room for them has changed",
        "the state of a, which may remember those tasks",
    ]


def test_a_pipeline_that_stops_proposing_says_how_many_tasks_go(with_tasks):
    restored, let_go = restore(with_tasks, *state(FRESH), None)
    assert restored.rollouts.transforms["a"]["table"].tolist() == [SAVED] * 2
    assert let_go[0] == "3 proposed task(s), since the room for them has changed"


def test_groups_do_not_outlast_the_rewritten_prompts_that_they_answer(tmp_path):
    rewriter = stateful("a", needs=lambda spec: Needs(own_prompts=True))
    blank, let_go = resumed(saved(tmp_path, state(SAVED, [rewriter])), state(FRESH, [stateful("a")]))
    assert {"rollouts.pool.group_status", "kv"} <= blank
    assert let_go == ["2 unfinished or waiting group(s), since the pool's sizes have changed"]


def with_rows(value, rows, *, probes=1, launch=2):
    """Its transform has two tables by row, and one that is as long as a pool of 3 rows by coincidence."""

    def init(spec):
        shapes = {"by_row": spec.rows, "pairs": (spec.rows, 3, spec.rows), "other": 3}
        return {name: np.zeros(shape, np.int32) for name, shape in shapes.items()}

    needs = Needs(rows=rows, launch=launch, probes=probes, own_prompts=True)
    columns = {"mark": np.zeros(3, np.int32)}
    part = gfcr.Transform(name="a", init=init, needs=lambda spec: needs, columns=lambda spec: columns)
    return state(value, [part])


@pytest.fixture(scope="module")
def fewer_rows(tmp_path_factory):
    """Two groups and a probe, as format 1 had them."""
    before, *rest = with_rows(SAVED, 2)
    pool = before.rollouts.pool.replace(serial=jax.device_put(np.array([7, 8, -2], np.int32)))
    before = before.replace(rollouts=before.rollouts.replace(pool=pool), kv=None)
    checkpoint = saved(tmp_path_factory.mktemp("checkpoints"), (before, *rest))
    return dataclasses.replace(
        checkpoint, manifest=dataclasses.replace(checkpoint.manifest, format_version=1)
    )


def test_a_format_1_pool_gains_blank_rows_ahead_of_its_probes(fewer_rows):
    restored, let_go = restore(fewer_rows, *with_rows(FRESH, 4), None)
    pool, tables = jax.device_get((restored.rollouts.pool, restored.rollouts.transforms["a"]))
    assert (let_go, pool.serial.tolist()) == ([], [7, 8, FRESH, FRESH, -2])
    is_old = pool.serial != FRESH
    by_row = flatten(pool.replace(serial=None, next_id=None, failed=None)) | {"by_row": tables["by_row"]}
    assert {"columns.mark", "own_prompt.tokens"} <= by_row.keys()
    for path, array in by_row.items():
        assert (is_old == (array != FRESH).T).all(), path
    assert ((tables["pairs"] != FRESH) == (is_old[:, None, None] & is_old)).all()
    assert tables["other"].tolist() == [SAVED] * 3

    fresh, spec, _ = with_rows(FRESH, 4)
    np.testing.assert_equal(jax.device_get(restore_stores(fewer_rows, fresh.rollouts, spec)[0]["a"]), tables)


@pytest.mark.parametrize("change", [{"launch": 3}, {"probes": 0}])
def test_a_format_1_pool_goes_when_the_config_has_changed_its_size(fewer_rows, change):
    _, let_go = restore(fewer_rows, *with_rows(FRESH, 4, **change), None)
    assert let_go[-1] == "3 unfinished or waiting group(s), since the pool's sizes have changed"


def test_other_weights_are_refused(checkpoint):
    with pytest.raises(gfcr.UserError, match="not the size of this model's"):
        restore(checkpoint, *state(FRESH, width=4), None)
