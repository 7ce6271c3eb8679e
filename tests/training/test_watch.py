import re

import pytest

import gfcr_jax as gfcr
from gfcr_jax.training._watch import Watch
from tests.support import small_config

IDLE = {
    "groups/closed": 4,
    "groups/trained": 4,
    "groups/informative": 0,
    "updates": 0,
    "updates/non_finite": 0,
    "prompts/epoch": 0.5,
}
WRONG, RIGHT = IDLE | {"reward": 0, "accuracy": 0}, IDLE | {"reward": 1, "accuracy": 1}
SKIPPED = IDLE | {"groups/closed": 0, "groups/trained": 0}
LEARNING = WRONG | {"groups/informative": 2, "updates": 1}


def review(rows, max_idle_steps=3):
    watch = Watch()
    return [
        watch.review(row | {"step": step}, batch_groups=4, max_idle_steps=max_idle_steps)
        for step, row in enumerate(rows, 1)
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (WRONG, "every answer was wrong"),
        (SKIPPED, "skipped every prompt"),
        (IDLE, "no rollout could be scored"),
        (WRONG | {"completions/clipped_ratio": 1}, "every rollout was truncated"),
        (RIGHT | {"groups/informative": 2, "updates/non_finite": 1}, "not finite"),
    ],
)
def test_a_stall_warns_then_stops_and_says_which_case_it_is(row, cause, caplog):
    *early, last = review([row] * 3)
    assert early == [None, None]
    assert cause in last
    assert caplog.text.count(cause) == 1


@pytest.mark.parametrize("rows", [[RIGHT] * 9, [RIGHT] + [SKIPPED] * 8, [WRONG, WRONG, LEARNING] * 3])
def test_a_solved_or_learning_run_goes_on(rows):
    assert review(rows) == [None] * 9


def test_a_batch_that_never_fills_trains_on_and_warns_once_in_a_while(caplog):
    assert review([LEARNING | {"groups/trained": 2}] * 101) == [None] * 101
    assert caplog.text.count("only 2 of 4 groups were kept within batch.max_groups") == 2


@pytest.mark.parametrize(
    ("reopened", "warned_at"),
    [([0] * 300, [50]), ([0] * 49 + [1] + [0] * 250, []), ([None] * 200 + [0] * 100, [250])],
    ids=["never_used", "used_once", "added_on_resuming"],
)
def test_a_part_that_never_has_work_is_named_once(reopened, warned_at, caplog):
    review([LEARNING | ({} if count is None else {"grow_groups/reopened": count}) for count in reopened])
    assert [message.partition(". ")[0] for message in caplog.messages] == [
        f"Step {step}: grow_groups has done nothing in 50 steps" for step in warned_at
    ]


def test_replay_is_not_missed_before_its_prompts_are_due(caplog):
    review([LEARNING | {"reuse_members/rollouts": 0, "prompts/epoch": step / 100} for step in range(1, 300)])
    assert [message.partition(":")[0] for message in caplog.messages] == ["Step 249"]


@pytest.mark.full
def test_a_run_names_the_parts_that_its_chain_leaves_idle(tmp_path, caplog):
    parts = (
        gfcr.control.grow_groups(by=4, max_size=8),
        gfcr.replay.retry_with_hint(lambda row: None),
        gfcr.replay.reuse_members(recalled_only=True),
    )
    config = small_config(steps=65, max_idle_steps=0, batch__group_size=8)
    config.pipeline = gfcr.recipes.grpo(config).add(*parts)
    gfcr.train(config, tmp_path)
    assert re.findall(r"(\w+) has done nothing", caplog.text) == [part.name for part in parts]


def test_stopping_can_be_switched_off():
    assert review([WRONG] * 9, max_idle_steps=0) == [None] * 9


def test_totals_pass_int32():
    watch, row = Watch(), {"tokens/generated": 2**31 - 1, "tokens/trained": 0, "rollouts/generated": 0}
    watch.add_totals(row)
    assert watch.add_totals(row)["total/tokens/generated"] == 2**32 - 2
