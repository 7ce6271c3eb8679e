import json

import pytest

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.cli import main
from gfcr_jax.training import settings_of
from gfcr_jax.training._compare import _sweep
from tests.support import small_config


def config_for(**keys):
    return small_config(data__eval=quickstart.problems("eval", 8), **keys)


def test_settings_are_every_pipeline_at_every_point_with_names_that_stay_inside_the_folder():
    assert settings_of(["config", "dapo"], {"batch.groups": [2, 4], "steps": [9]}) == {
        "config,batch.groups=2,steps=9": {"batch.groups": 2, "steps": 9},
        "config,batch.groups=4,steps=9": {"batch.groups": 4, "steps": 9},
        "dapo,batch.groups=2,steps=9": {"pipeline": "dapo", "batch.groups": 2, "steps": 9},
        "dapo,batch.groups=4,steps=9": {"pipeline": "dapo", "batch.groups": 4, "steps": 9},
    }
    points = [{"model": "../a/b"}, {"model": ".._a_b"}, {"model": "x" * 999}, {"model": len}, {"model": max}]
    names = list(settings_of({"..": "grpo"}, points))
    assert len(names) == 5 and not any("/" in name or name[0] == "." or len(name) > 255 for name in names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pipelines": "grpo,april"}, "a list of recipes"),
        ({"pipelines": ["grpo", "grpo"]}, "given twice"),
        ({"pipelines": ["aprl"]}, "In the setting aprl: .*Did you mean 'april'"),
        ({"seeds": [0, 0]}, "different seeds"),
        ({"seeds": 3}, "different seeds"),
        ({"grid": {"groups": [2]}}, "Did you mean batch.groups"),
        ({"grid": {"batch.groups": 2}}, "list of values"),
        ({"grid": {"batch.groups": ["two"]}}, "type int"),
        ({"grid": {"batch.groups": [2, 999]}}, "batch.groups=999: .*usable prompts"),
        ({"grid": {"seed": [1]}}, "as seeds"),
        ({"grid": {"data.eval": [None]}}, "set data.eval"),
    ],
)
def test_a_mistake_is_refused_before_any_run_starts(arguments, message, tmp_path):
    config = config_for()
    with pytest.raises(gfcr.UserError, match=message):
        gfcr.compare(config, tmp_path, **arguments)
    assert not list(tmp_path.iterdir()) and (config.batch.groups, config.pipeline) == (4, "grpo")


def test_recipes_are_not_scored_by_another_reward_than_the_configs_own_chain(tmp_path, monkeypatch):
    monkeypatch.setattr(_sweep, "train_in", lambda *arguments, **options: None)
    config = config_for()
    config.pipeline = gfcr.recipes.april(config)
    assert list(gfcr.compare(config, tmp_path, pipelines=["config", "grpo"], seeds=[0]).runs) == [
        "config",
        "grpo",
    ]
    config.reward = "math"
    with pytest.raises(gfcr.UserError, match="has a reward of its own"):
        gfcr.compare(config, tmp_path, pipelines=["config", "grpo"])


def test_a_recipe_keeps_its_objective_unless_its_name_shows_another(tmp_path, monkeypatch):
    monkeypatch.setattr(_sweep, "train_in", lambda *arguments, **options: None)
    config = config_for(objective="tapered")
    with pytest.raises(gfcr.UserError, match="would replace the objective of grpo"):
        gfcr.compare(config, tmp_path, pipelines=["config", "grpo"])
    result = gfcr.compare(config, tmp_path, pipelines=["grpo"], seeds=[0], grid={"objective": ["dapo"]})
    assert list(result.runs) == ["grpo,objective=dapo"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 0-2", "whole numbers"),
        ("--grid lr=1,2", "Did you mean --grid optimizer.learning_rate"),
        ("--grid batch.groups", "a key and its values"),
        ("--grid batch.groups=2,x", "whole number"),
        ("--grid steps=1 --grid steps=2", "twice"),
        ("--pipelines grpo --config.pipeline=dapo", "no effect"),
        ("--config.seed=1", "no effect"),
        ("--target 90", "at most 1"),
    ],
)
def test_the_command_names_a_mistake(flags, message, tmp_path, capsys):
    assert main(["compare", "quickstart", "--workdir", str(tmp_path), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_command_goes_on_after_a_run_that_raises_and_then_exits_2(tmp_path, capsys, monkeypatch):
    tried = []

    def train_in(config, *arguments, **options):
        tried.append((config.seed, config.sampling.stop))
        raise MemoryError("too large")

    monkeypatch.setattr(_sweep, "train_in", train_in)
    grid = ["--seeds", "3, 5", "--grid", 'sampling.stop=["a","b"],None']
    assert main(["compare", "quickstart", "--workdir", str(tmp_path), *grid]) == 2
    assert tried == [(3, ["a", "b"]), (3, None), (5, ["a", "b"]), (5, None)]
    assert capsys.readouterr().out.count("MemoryError: too large") == 4
    assert "too large" in (tmp_path / "comparison.html").read_text()


@pytest.mark.full
def test_a_sweep_stops_at_the_cap_resumes_and_refuses_other_settings(tmp_path, monkeypatch):
    config, options = config_for(steps=100), {"pipelines": ["gfcr"], "seeds": [1], "target": 1.0}
    (run,) = gfcr.compare(config, tmp_path, cap=1500, **options).runs["gfcr"]
    rows = [json.loads(line) for line in (tmp_path / "gfcr/seed-1/metrics.jsonl").read_text().splitlines()]
    spent = [sum(row[f"tokens/{kind}"] for kind in ("generated", "trained", "replayed")) for row in rows[1:]]
    assert sum(spent[:-1]) < 1500 <= sum(spent) and run.tokens == 3000 and "spent the cap" in run.failure
    assert all("eval/accuracy" in row for row, tokens in zip(rows[1:], spent, strict=True) if tokens >= 30)
    assert (config.seed, config.eval.every) == (0, 50)
    # Every prompt has 48 tokens, of which the last is the input that predicts the first of the response.
    first = rows[1]
    assert first["microbatches/tokens"] == first["tokens/trained"] + 47 * first["groups/trained"]
    assert (first["decode/tokens"] - first["tokens/generated"]) >= 47 * first["groups/closed"]

    resumed = []
    monkeypatch.setattr(_sweep, "train_in", lambda config, folder, **options: resumed.append(folder.name))
    assert gfcr.compare(config, tmp_path, cap=1500, **options).runs["gfcr"] == [run] and resumed == []
    gfcr.compare(config, tmp_path, cap=10**6, **options | {"seeds": [1, 2]})
    assert resumed == ["seed-1", "seed-2"]
    for changed, message in (
        (config_for(steps=100, optimizer__learning_rate=0.1), "optimizer.learning_rate"),
        (config_for(steps=100, eval__max_prompts=4), "eval.max_prompts"),
        (config_for(steps=100, eval__every=7), "eval.every"),
        (config_for(steps=100, learner__skip_zero_advantage=False), "skip_zero_advantage"),
        (config_for(steps=100, data__train=quickstart.problems("train", 30)), "other training prompts"),
    ):
        with pytest.raises(gfcr.UserError, match=message):
            gfcr.compare(changed, tmp_path, cap=1500, **options)
