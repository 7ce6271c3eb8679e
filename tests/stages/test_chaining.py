"""A run as the next run's model or teacher, and `gfcr.sample`."""

import json
import shutil

import jax
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import models, quickstart
from gfcr_jax.checkpoint import open_model
from gfcr_jax.cli import main
from tests.stages.test_sft import sft_config
from tests.support import small_config

pytestmark = pytest.mark.slow
PROMPTS = [row["prompt"] for row in quickstart.problems("eval", 3)]


def weights(source):
    return jax.tree.leaves(open_model(source).load(lambda name, tensor: jax.device_put(tensor)))


def assert_same_model(first, second):
    for a, b in zip(weights(first), weights(second), strict=True):
        np.testing.assert_array_equal(a, b)


def stage(model, workdir, rank=0, steps=2):
    keys = {"lora__rank": rank, "steps": steps, "checkpoint__every": 1, "checkpoint__keep": 1}
    return gfcr.train(sft_config(model=str(model), optimizer__learning_rate=1e-2, **keys), workdir)


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """LoRA on the base model, LoRA on that, and a full fine-tune on that."""
    folder = tmp_path_factory.mktemp("line")
    stage(quickstart.MODEL, folder / "first", rank=2)
    stage(folder / "first", folder / "second", rank=2)
    stage(folder / "second", folder / "third")
    return folder


def test_a_workdir_is_the_model_that_its_export_is(line, tmp_path):
    for name in ("first", "second", "third"):
        gfcr.export(line / name, tmp_path / name)
        assert_same_model(line / name, tmp_path / name)
    assert np.abs(weights(line / "second")[3] - weights(line / "first")[3]).max() > 1e-4
    from_export = stage(tmp_path / "second", tmp_path / "again")
    lines = map(json.loads, (line / "third" / "metrics.jsonl").read_text().splitlines())
    assert [row.get("loss") for row in lines] == [row.get("loss") for row in from_export]


def test_an_adapter_on_a_run_is_exported_only_against_that_runs_export(line, tmp_path):
    with pytest.raises(gfcr.UserError, match="Export that first"):
        gfcr.export(line / "second", tmp_path / "adapter", adapter_only=True)
    with pytest.raises(gfcr.UserError, match="not the ones that it had then"):
        gfcr.export(line / "second", tmp_path / "adapter", base_model=str(quickstart.MODEL))
    gfcr.export(line / "first", tmp_path / "base")
    gfcr.export(line / "second", tmp_path / "adapter", adapter_only=True, base_model=str(tmp_path / "base"))
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(tmp_path / "base")


def test_a_run_outlives_the_further_training_of_its_parent(tmp_path):
    parent, child, full = (tmp_path / name for name in ("parent", "child", "full"))
    stage(quickstart.MODEL, parent)
    stage(parent, child, rank=2)
    stage(parent, full)
    expected = stage(parent, tmp_path / "whole", rank=2, steps=3)
    stage(quickstart.MODEL, parent, steps=4)
    assert sorted(path.name for path in (parent / "checkpoints").iterdir()) == ["2", "2.kept", "4"]
    assert stage(parent, child, rank=2, steps=3)[-1]["loss"] == expected[-1]["loss"]
    assert_same_model(child, tmp_path / "whole")
    with pytest.raises(gfcr.UserError, match="another model"):
        stage(parent / "checkpoints" / "4", child, rank=2, steps=4)

    shutil.rmtree(parent)
    gfcr.export(full, tmp_path / "exported")
    assert_same_model(full, tmp_path / "exported")
    with pytest.raises(gfcr.UserError, match=r"adapters were trained on .* which is gone"):
        gfcr.export(child, tmp_path / "lost")


def test_runs_that_move_together_still_open(tmp_path):
    stage(quickstart.MODEL, tmp_path / "here" / "parent")
    stage(tmp_path / "here" / "parent", tmp_path / "here" / "child", rank=2)
    gfcr.export(tmp_path / "here" / "child", tmp_path / "before")
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert_same_model(there / "child", tmp_path / "before")
    assert stage(there / "parent", there / "child", rank=2, steps=3)[-1]["step"] == 3


@pytest.mark.full
def test_a_teacher_changes_only_when_the_config_says_so_and_a_sweep_reads_one_checkpoint(tmp_path):
    def teacher_read(teacher, steps):
        gfcr.train(small_config(pipeline="distill", teacher=str(teacher), steps=steps), tmp_path / "run")
        return json.loads((tmp_path / "run" / "run.json").read_text())["checkpoints"].get("teacher", "")[-1:]

    def sweep(seeds):
        config = small_config(model=str(parent), steps=1, data__eval=quickstart.problems("eval", 2))
        gfcr.compare(config, tmp_path / "sweep", seeds=seeds)

    parent = tmp_path / "parent"
    stage(quickstart.MODEL, parent)
    assert teacher_read(parent / "checkpoints" / "2", 1) == "2"
    sweep([0])
    stage(quickstart.MODEL, parent, steps=4)
    with pytest.raises(gfcr.UserError, match="has trained on"):
        sweep([0, 1])
    assert teacher_read(parent, 2) == "4"
    gfcr.export(parent, tmp_path / "folder")
    teacher_read(tmp_path / "folder", 3)
    shutil.copy(quickstart.MODEL / "model.safetensors", tmp_path / "folder")
    with pytest.raises(gfcr.UserError, match="have changed since the run"):
        teacher_read(tmp_path / "folder", 4)


def greedy(model, prompt, count):
    tokenizer, forward = gfcr.data.load_tokenizer(quickstart.MODEL), jax.jit(lambda ids: model(ids[None])[0])
    ids = np.pad(tokenizer.encode(prompt), (0, count))
    for at in range(len(ids) - count, len(ids)):
        ids[at] = forward(ids)[at - 1].argmax()
    return tokenizer.spell(ids[-count:]).partition("<eos>")[0]


def test_sample_answers_each_prompt_in_order_as_a_plain_forward_pass_does(line, tmp_path):
    gfcr.export(line / "second", tmp_path)
    prompts = [*PROMPTS, PROMPTS[0]]
    expected = [greedy(models.load(tmp_path), prompt, 6) for prompt in prompts]
    assert gfcr.sample(line / "second", prompts, max_new_tokens=6, temperature=0) == expected


def test_sample_draws_repeats_apart_and_fills_several_pools():
    texts = gfcr.sample(quickstart.MODEL, PROMPTS[:1] * 520, 3, 1.0)
    assert len(texts) == 520 and len(set(texts[-8:])) > 1 and texts[-8:] != texts[:8]


def test_the_command_asks_a_run_as_it_was_trained(stand_in_model, tmp_path, capsys):
    rows = [{"prompt": f"{n}?", "completion": "yes"} for n in range(4)]
    keys = {"data__train": rows, "data__solution_column": None, "data__system_prompt": "Be kind.", "steps": 1}
    gfcr.train(sft_config(model=stand_in_model, sampling__max_new_tokens=5, **keys), tmp_path / "run")
    gfcr.export(tmp_path / "run", tmp_path / "model")
    (expected,) = gfcr.sample(tmp_path / "model", "1?", 5, system_prompt="Be kind.")
    assert [expected] != gfcr.sample(tmp_path / "model", "1?", 5)
    (tmp_path / "asked.csv").write_text("Question,Topic\n1?,sums\n")
    capsys.readouterr()
    assert main(["sample", str(tmp_path / "run"), "--data", str(tmp_path / "asked.csv")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["completion"], printed["Topic"]) == (expected, "sums")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": ["1" * 200]}, "over the limit"),
        ({"prompts": [{"role": "user", "content": "1"}]}, r"give \[messages\]"),
        ({"prompts": ["1=", " "]}, "is empty"),
        ({"max_new_tokens": 500}, "context of 128"),
        ({"temperature": -1}, "0 or more"),
    ],
)
def test_sample_names_a_mistake(arguments, message):
    with pytest.raises(gfcr.UserError, match=message):
        gfcr.sample(quickstart.MODEL, **{"prompts": PROMPTS} | arguments)
