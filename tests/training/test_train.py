import json
import logging
import shutil

import jax
import numpy as np
import optax
import pytest

import gfcr_jax as gfcr
from gfcr_jax import models, quickstart
from gfcr_jax.checkpoint._trained import load_trained
from gfcr_jax.cli import main
from tests.checkpoint.support import assert_same_run, lines
from tests.support import skip_reuse_and_drop, small_config


def everything(config):
    return gfcr.chain(gfcr.control.vade(), skip_reuse_and_drop(config).chain)


def full_config(**keys):
    defaults = {
        "pipeline": everything,
        "steps": 20,
        "data__eval": quickstart.problems("eval", 11),
        "eval__every": 8,
    }
    defaults |= {
        "sampling__slots": 12,
        "checkpoint__every": 4,
        "checkpoint__keep": 5,
        "learner__minibatches": 2,
    }
    return small_config(**defaults | keys)


def untimed(rows):
    return [{name: value for name, value in row.items() if name not in ("step_time", "time")} for row in rows]


def weights(workdir):
    return load_trained(workdir, dtype="float32")[1]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Twenty steps with every stage on, and the number of programs compiled by the time of each step."""
    compiled, at_step = [], {}

    def listener(event, duration, **details):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    def reward(completions, answer, trainer_state, log_metric, **columns):
        at_step.setdefault(trainer_state.global_step, len(compiled))
        log_metric("progress", trainer_state.global_step / 20)
        return quickstart.reward(completions, answer)

    jax.monitoring.register_event_duration_secs_listener(listener)
    workdir = tmp_path_factory.mktemp("run")
    history = gfcr.train(full_config(reward=reward), workdir)
    jax.monitoring.unregister_event_duration_listener(listener)
    return workdir, history, at_step, reward


@pytest.mark.slow
def test_the_metrics_file_has_a_line_a_step_with_the_documented_keys(run):
    workdir, history, *_ = run
    assert [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()] == history
    assert [row["step"] for row in history] == list(range(21))
    assert [row["step"] for row in history if "eval/accuracy" in row] == [0, 8, 16, 20]
    assert all(name == "step" or name.startswith("eval/") for name in history[0])
    fixed = "reward loss step_time frac_reward_zero_std completions/mean_length rollouts/generated"
    fixed += (
        " tokens/generated tokens/trained tokens/stale_fraction decode/steps decode/slots decode/occupancy"
    )
    assert set(fixed.split()) <= set(history[1])
    assert all(np.isfinite(value) for row in history for value in row.values())
    assert history[1]["rewards/logged/progress"] == pytest.approx(1 / 20)
    assert sorted(int(path.name) for path in (workdir / "checkpoints").iterdir()) == [4, 8, 12, 16, 20]


@pytest.mark.slow
def test_each_step_logs_a_group_of_its_rollouts(run):
    rollouts, gold = lines(run[0] / "rollouts.jsonl"), quickstart.problems("train", 24)
    assert sorted({row["step"] for row in rollouts}) == list(range(1, 21))
    assert len({(row["step"], row["prompt_id"]) for row in rollouts}) == 20
    for row in rollouts:
        assert row["prompt"] == gold[row["prompt_id"]]["prompt"]
        assert row["correct"] == (
            quickstart.final_answer(row["completion"]) == gold[row["prompt_id"]]["answer"]
        )


@pytest.mark.slow
def test_invariant_1_nothing_compiles_after_the_first_step(run):
    at_step = run[2]
    assert 0 < at_step[0] < at_step[1] == at_step[20]


@pytest.mark.slow
def test_invariant_2_tokens_balance_through_the_learner(run):
    steps = run[1][1:]
    spent = sum(row["tokens/trained"] + row["tokens/no_gradient"] + row["tokens/dropped"] for row in steps)
    assert steps[-1]["total/tokens/generated"] == spent + steps[-1]["tokens/in_flight"]


@pytest.mark.slow
def test_the_sampler_gets_each_update(run):
    steps = run[1][1:]
    gaps = [row.get("sampling/sampling_logp_difference/max") for row in steps]
    assert sum(gap is not None for gap in gaps) > 10
    assert max(filter(None, gaps)) < 1e-4
    assert max(row["tokens/stale_fraction"] for row in steps) > 0


@pytest.mark.slow
def test_invariant_7_a_resumed_run_is_the_same_bit_for_bit(run, tmp_path):
    workdir, history, _, reward = run
    broken = shutil.copytree(workdir, tmp_path / "broken")
    for step in (12, 16, 20):
        shutil.rmtree(broken / "checkpoints" / str(step))
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "rew')
    assert history[8]["tokens/in_flight"] > 0
    assert untimed(gfcr.train(full_config(reward=reward), broken)) == untimed(history)
    assert_same_run(broken, workdir)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data__train": quickstart.problems("train", 25)}, "other training prompts"),
        ({"lora__rank": 2}, "other LoRA settings"),
        ({"seed": 1}, "another seed"),
    ],
)
def test_a_run_that_does_not_fit_is_refused_and_left_whole(run, keys, message):
    before = (run[0] / "metrics.jsonl").read_bytes()
    with pytest.raises(gfcr.UserError, match=message):
        gfcr.train(full_config(steps=21, **keys), run[0])
    assert (run[0] / "metrics.jsonl").read_bytes() == before


def edited_model(folder, edits):
    """A copy of the quickstart's model, with keys of its JSON files replaced."""
    shutil.copytree(quickstart.MODEL, folder)
    for name, keys in edits.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | keys))
    return str(folder)


@pytest.mark.slow
def test_other_files_beside_the_same_weights_do_not_resume_but_still_export(run, tmp_path, caplog):
    words = json.loads((quickstart.MODEL / "tokenizer.json").read_text())["model"]
    words["vocab"] |= {"1": words["vocab"]["2"], "2": words["vocab"]["1"]}
    edits = {
        "config.json": {"rms_norm_eps": 0.5},
        "tokenizer.json": {"model": words},
        "tokenizer_config.json": {"chat_template": "{{ messages[0].content }}"},
    }
    model, before = edited_model(tmp_path / "edited", edits), (run[0] / "run.json").read_bytes()
    named = "norm_eps, from 1e-06 to 0.5; the tokenizer's vocabulary; the chat template. "
    with pytest.raises(gfcr.UserError, match=f"began: {named}"):
        gfcr.train(full_config(model=model, steps=21), run[0])
    assert (run[0] / "run.json").read_bytes() == before
    gfcr.export(run[0], tmp_path / "export", base_model=model)
    assert f"began: {named}" in caplog.text


@pytest.mark.slow
def test_a_run_exports_from_a_base_model_with_no_tokenizer(run, tmp_path, caplog):
    model = shutil.copytree(quickstart.MODEL, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    gfcr.export(run[0], tmp_path / "export", base_model=str(model))
    assert (tmp_path / "export" / "model.safetensors").exists()
    assert "Cannot tell whether" in caplog.text


@pytest.mark.slow
def test_a_model_may_move_and_get_a_longer_context_and_another_eos(run, tmp_path, caplog):
    edits = {"config.json": {"max_position_embeddings": 256}, "generation_config.json": {"eos_token_id": 19}}
    model, workdir = edited_model(tmp_path / "moved", edits), shutil.copytree(run[0], tmp_path / "run")
    assert gfcr.train(full_config(model=model, reward=run[3]), workdir) == run[1]
    gfcr.export(workdir, tmp_path / "export")
    assert "has changed" not in caplog.text


@pytest.mark.slow
def test_a_run_exports_and_evaluates_as_it_was_trained(run, tmp_path):
    workdir, history, *_ = run
    gfcr.export(workdir, tmp_path / "model")
    exported = models.load(tmp_path / "model")
    np.testing.assert_array_equal(
        exported.head(), weights(workdir)["embedding" if exported.lm_head is None else "lm_head"]
    )
    assert abs(exported.head() - models.load(quickstart.MODEL).head()).max() > 1e-4
    figures = gfcr.evaluate(full_config(), workdir, samples=0)["eval"]
    assert (figures["prompts"], figures["accuracy"]) == (11, pytest.approx(history[-1]["eval/accuracy"]))
    best = max((row["eval/accuracy"], row["step"]) for row in history[1:] if "eval/accuracy" in row)[1]
    for step, expected in (("best", best), ("4", 4)):
        assert main(["export", str(workdir), str(tmp_path / step), "--step", step]) == 0
        head = models.load(tmp_path / step).head()
        stored = weights(workdir / "checkpoints" / str(expected))
        np.testing.assert_array_equal(head, stored["embedding" if exported.lm_head is None else "lm_head"])
    assert abs(head - exported.head()).max() > 1e-4
    with pytest.raises(gfcr.UserError, match="not the ones"):
        gfcr.export(workdir, tmp_path / "other", base_model=str(tmp_path / "model"))
    with pytest.raises(gfcr.UserError, match="another model"):
        gfcr.train(full_config(model=str(tmp_path / "model")), workdir)


@pytest.mark.full
def test_a_failing_reward_stops_the_run_and_loses_no_step(tmp_path):
    def flaky(completions, answer, trainer_state, **columns):
        if trainer_state.global_step == 3:
            raise KeyError("gold")
        return quickstart.reward(completions, answer)

    keys = {"steps": 4, "pipeline": "april", "checkpoint__kv": False, "optimizer__algorithm": optax.lion}
    with pytest.raises(gfcr.UserError, match=r"flaky.*KeyError"):
        gfcr.train(small_config(reward=flaky, **keys), tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]
    assert not (tmp_path / "checkpoints" / "2" / "kv").exists()
    assert [row["step"] for row in gfcr.train(small_config(**keys), tmp_path)] == [1, 2, 3, 4]


@pytest.mark.full
def test_all_correct_warns_and_all_wrong_stops_with_a_checkpoint(tmp_path, caplog):
    def reward(completions, trainer_state, **columns):
        return [float(trainer_state.global_step <= 4)] * len(completions)

    config = small_config(reward=reward, pipeline="dapo", steps=50, max_idle_steps=3, batch__max_groups=8)
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(gfcr.UserError, match=r"step 7.*every answer was wrong"),
    ):
        gfcr.train(config, tmp_path)
    assert caplog.text.count("every answer was correct") == 1
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["groups/admitted"], row["updates"]) for row in rows] == [(8, 0)] * 7
    assert (tmp_path / "checkpoints" / "7").is_dir()


def test_a_workdir_with_someone_elses_metrics_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs\n")
    with pytest.raises(gfcr.UserError, match="not from a gfcr run"):
        gfcr.train(small_config(), tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "theirs\n"
