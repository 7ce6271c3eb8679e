"""Several sources in one run, and evaluation prompts that the training data holds too."""

import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import UserError, data, quickstart
from gfcr_jax.step._admission import weighted
from gfcr_jax.step._mix import Mix
from gfcr_jax.testing import ScriptedRun
from gfcr_jax.training._job import Job
from tests.support import scripted, small_config

ROWS = quickstart.problems("train", 40)


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def texts(prompts):
    return [row["prompt"] for row in prompts.rows(range(len(prompts)))]


def trained_on(left_out_before=None, **keys):
    job = Job(small_config(**keys))
    return job.training_set(job.datasets.leaked(left_out_before))


def test_a_list_of_files_is_loaded_in_order_each_with_its_own_columns(tmp_path):
    first = written(tmp_path / "z.jsonl", [row | {"solution": "long"} for row in ROWS[:5]])
    second = tmp_path / "a.csv"
    second.write_text("question,solution\n" + "".join(f"{r['prompt']},{r['answer']}\n" for r in ROWS[5:8]))
    for source in ([first, second], (first, str(second))):
        prompts = trained_on(data__train=source)
        assert prompts.sources == {"z": 5, "a": 3}
        found = [(row["prompt"], row["answer"]) for row in prompts.rows(range(8))]
        assert found == [(row["prompt"], str(row["answer"])) for row in ROWS[:8]]
        assert [prompts.source_of(index) for index in (0, 4, 5, 7)] == ["z", "z", "a", "a"]
    assert texts(trained_on(data__train=[first])) == texts(trained_on(data__train=first))
    assert len(list(data.read_rows([first, second]))) == 8


def test_a_dict_names_its_sources_and_one_may_be_several_files(tmp_path):
    shards = [written(tmp_path / f"{n}.jsonl", ROWS[n : n + 3]) for n in (0, 3)]
    assert trained_on(data__train={"b": shards, "a": ROWS[10:14]}).sources == {"a": 4, "b": 6}


@pytest.mark.parametrize(
    "prompts", [["1/2", "3/4"], ["x/y"], ["Fix setup.json", "Say hi"], ["a", "b"], ["."]]
)
def test_bare_prompts_stay_prompts(prompts):
    assert [row["prompt"] for row in data.read_rows(prompts)] == prompts


def test_a_mistyped_file_is_never_a_prompt(tmp_path):
    real = written(tmp_path / "a.jsonl", ROWS)
    for source in (["missing.jsonl"], [real, str(tmp_path / "b.jsnl")], {"a": [real, "b"]}):
        with pytest.raises(UserError, match="no such file"):
            trained_on(data__train=source)


@pytest.mark.parametrize(
    ("train", "weights", "message"),
    [
        ({"prompt": ["1+2", "3+4"], "answer": [3, 7]}, None, "'prompt' looks like a column"),
        ({}, None, "an empty dict"),
        ({"a": ROWS, "b": ROWS[:3]}, None, "'b': every row repeats"),
        (ROWS, {"train": 1}, "data.train is one source"),
        ({"a": ROWS[:9], "b": ROWS[9:]}, {"a": 1}, "a number for each source"),
        ({"a": ROWS[:9], "b": ROWS[9:]}, [1, 2], "a number for each source"),
        ({"a": ROWS[:9], "b": ROWS[9:]}, {"a": -1, "b": 1}, "from 0 up"),
        ({"a": ROWS[:9], "b": ROWS[9:]}, {"a": 0, "b": 0}, "one must be above 0"),
        ({"a": ROWS[:2], "b": ROWS[9:]}, {"a": 1, "b": 0}, "only 2 usable prompts"),
    ],
)
def test_sources_and_weights_that_cannot_work_are_refused(train, weights, message):
    with pytest.raises(UserError, match=message):
        trained_on(data__train=train, data__weights=weights)


def test_weights_share_out_each_epoch_and_a_source_uses_its_prompts_evenly():
    mix = Mix.of({"a": 7, "b": 90, "c": 3}, {"a": 2, "b": 3, "c": 0})
    epoch, place = np.divmod(np.arange(21 * 100), 100)
    ids = np.asarray(jax.jit(lambda: weighted(jax.random.key(0), jnp.array(epoch), jnp.array(place), mix))())
    assert ((ids < 7).reshape(21, 100).sum(axis=1) == 40).all()
    assert np.bincount(ids, minlength=100).tolist() == [21 * 40 // 7] * 7 + [21 * 60 // 90] * 90 + [0] * 3
    assert Mix.of({"a": 5, "b": 5}, {"a": 1000, "b": 1}).draws == (9, 1)


@pytest.mark.slow
def test_batches_follow_the_weights_and_each_source_has_its_own_metrics():
    parts = gfcr.generate.sync(), gfcr.filter.reward(scripted), gfcr.filter.group_advantage()
    run = ScriptedRun(
        *parts, outcomes=lambda pool, step: (pool.prompt_id < 40)[:, None], prompts=200, groups=4
    )
    run.collector.mix = Mix.of({"easy": 40, "hard": 160}, {"easy": 3, "hard": 1})
    totals = collections.Counter()
    for _ in range(100):
        batch, metrics = run.step()
        easy = int((batch.prompt_id < 40).sum())
        assert (metrics["sources/easy/groups/closed"], metrics["sources/hard/groups/closed"]) == (
            easy,
            4 - easy,
        )
        assert not easy or metrics["sources/easy/accuracy"] == 1
        assert easy == 4 or metrics["sources/hard/accuracy"] == 0
        totals["easy"] += easy
    assert totals["easy"] / 400 == pytest.approx(0.75, abs=0.02)


def test_the_job_passes_the_weights_on(tmp_path):
    files = [written(tmp_path / f"{name}.jsonl", rows) for name, rows in (("z", ROWS[:10]), ("a", ROWS[10:]))]
    job = Job(small_config(data__train=files, data__weights=[3, 1]))
    assert job.algorithm(job.training_set()).program.collector.mix == Mix(("z", "a"), (10, 30), (30, 10))


def test_evaluation_prompts_are_counted_and_left_out_however_their_answers_are_written(caplog):
    held_out = [{"question": row["prompt"], "solution": "other"} for row in ROWS[3:6]] + ROWS[30:]
    prompts = trained_on(data__train={"a": ROWS[:5], "b": ROWS[5:30]}, data__eval=held_out)
    expected = trained_on(data__train=ROWS[:3] + ROWS[6:30])
    assert (texts(prompts), prompts.sources) == (texts(expected), {"a": 3, "b": 24})
    np.testing.assert_equal((prompts.tokens, prompts.offsets), (expected.tokens, expected.offsets))
    assert "3 prompt(s) of the evaluation set 'eval' are in data.train too. They are left out" in caplog.text


def test_a_prompt_is_the_same_as_a_message_and_with_other_spacing(stand_in_model):
    train = [{"prompt": f"What is  {n}?"} for n in range(8)]
    held_out = [
        {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2? "}]}
    ]
    keys = {"model": stand_in_model, "sampling__max_prompt_tokens": 200}
    assert "What is  2?" not in texts(trained_on(data__train=train, data__eval=held_out, **keys))


def test_the_same_source_for_both_is_trained_on(tmp_path):
    file, other = written(tmp_path / "a.jsonl", ROWS[:20]), written(tmp_path / "b.jsonl", ROWS[20:30])
    copy = written(tmp_path / "copy.jsonl", ROWS[:20])
    for train, held_out, count in (
        (ROWS[:20], ROWS[:20], 20),
        (file, tmp_path / "." / "a.jsonl", 20),
        (file, copy, 20),
        ([file, other], {"seen": other, "leaked": ROWS[:2]}, 28),
    ):
        assert len(trained_on(data__train=train, data__eval=held_out)) == count


def test_tasks_that_share_one_prompt_are_told_apart_by_their_rows():
    games = [{"prompt": ROWS[0]["prompt"], "seed": seed} for seed in range(12)]
    for held_out, left in ((games[9:], 9), (games[11:], 10), (games[9:10], 9)):
        assert len(trained_on(data__train=games[:10], data__eval=held_out)) == left


def test_a_shared_prompt_among_others_costs_only_the_task_that_is_held_out():
    games = [{"prompt": ROWS[0]["prompt"], "seed": seed} for seed in range(12)]
    for held_out, left in ((games[11:], 30), (games[9:], 29)):
        assert len(trained_on(data__train=games[:10] + ROWS[1:21], data__eval=held_out)) == left


def test_copies_that_differ_in_a_column_of_their_own_are_still_found():
    def copies(rows, count):
        return [row | {"repeat": copy} for row in rows for copy in range(count)]

    assert len(trained_on(data__train=ROWS, data__eval=copies(ROWS[:3], 4))) == 37
    assert len(trained_on(data__train=copies(ROWS[:10], 5), data__eval=ROWS[:3])) == 35


def test_a_resumed_run_keeps_the_prompts_that_it_began_with(caplog):
    prompts = trained_on([0], data__train=ROWS, data__eval=ROWS[5:7])
    assert texts(prompts) == [row["prompt"] for row in ROWS[1:]]
    assert "trains on them" in caplog.text


def test_too_few_prompts_without_the_evaluation_sets_says_why():
    with pytest.raises(UserError, match=r"only 2 usable prompts once 8 that data\.eval holds are left out"):
        trained_on(data__train=ROWS[:10], data__eval=ROWS[:8])
