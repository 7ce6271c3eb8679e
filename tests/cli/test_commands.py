import json
import sqlite3
import textwrap

import pytest

from gfcr_jax import models
from gfcr_jax.cli import main
from gfcr_jax.cli._config_file import loaded_config, shipped_names
from gfcr_jax.rewards import Scorer

SMALL = ["--config.steps=2", "--config.batch.groups", "2", "--config.eval.max_prompts=6"]


@pytest.mark.full
def test_train_eval_and_export_with_lora_in_bfloat16(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, flags = "runs/quickstart", [*SMALL, "--config.lora.rank=2", "--config.dtype=bfloat16"]
    kl = "--config.learner.kl_weight=0.1"
    assert main(["train", "quickstart", *flags, kl]) == 0
    output = capsys.readouterr()
    assert "Held-out accuracy went from" in output.out
    assert "reward=" in output.err
    assert main(["train", "quickstart", "--workdir", run, *flags, kl]) == 0
    assert "It is finished" in capsys.readouterr().err

    assert main(["eval", "quickstart", "--workdir", run, "--samples", "3", *SMALL]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["prompts"] == 6
    assert 0 <= figures["pass@1"] <= figures["pass@3"] >= figures["majority@3"]

    assert main(["export", run, str(tmp_path / "merged")]) == 0
    assert main(["export", run, str(tmp_path / "adapter"), "--adapter-only"]) == 0
    assert models.load(tmp_path / "merged").config.num_layers == 2
    assert (tmp_path / "merged" / "tokenizer.json").exists()
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["r"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "quickstrat"], "or one of: code, math"),
        (["train", "quickstart", "--config.batch.group=2"], "Did you mean --config.batch.groups?"),
        (["train", "quickstart", "--config.learning_rate=2"], "--config.optimizer.learning_rate?"),
        (["train", "quickstart", "--config.steps=many"], "must be a whole number"),
        (["train", "quickstart", "--config.steps"], "needs a value"),
        (["train", "quickstart", "--steps=3"], "Unknown argument --steps"),
        (["train", "quickstart", "--config.data.train=missing.jsonl"], "missing.jsonl"),
        (["eval", "quickstart"], "holds no run"),
    ],
)
def test_a_mistake_exits_2_with_one_message(arguments, message, tmp_path, capsys):
    assert main([*arguments, "--workdir", str(tmp_path)]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("config.stepz = 3", "line 4: AttributeError"),
        ("config.steps = 'ten'", "line 4: TypeError"),
        ("config.steps = = 3", "line 4: SyntaxError"),
        ("config = None", "must return a gfcr.default_config()"),
        (
            "config.model, config.pipeline = 'm', lambda config: gfcr.control.gresso()",
            "line 4: AttributeError",
        ),
    ],
)
def test_a_mistake_in_a_config_file_is_located(body, message, tmp_path, capsys):
    lines = textwrap.indent(f"config = gfcr.default_config()\n{body}\nreturn config\n", "    ")
    (tmp_path / "mine.py").write_text(f"import gfcr_jax as gfcr\ndef get_config():\n{lines}")
    assert main(["train", str(tmp_path / "mine.py"), "--workdir", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_flags_take_each_keys_type_and_can_replace_objects():
    flags = "pipeline=dapo reward=['math','code'] optimizer.learning_rate=1e-4 sampling.slots=4 "
    flags += "sampling.temperature=1 learner.remat data.eval=None data.prompt_column=007"
    with loaded_config("math", [f"--config.{flag}" for flag in flags.split()]) as config:
        assert (config.pipeline, config.reward, config.optimizer.learning_rate) == (
            "dapo",
            ["math", "code"],
            1e-4,
        )
        assert (config.sampling.slots, config.learner.remat, config.data.prompt_column) == (4, True, "007")


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("sampling.stop", "</answer>", "</answer>"),
        ("sampling.stop", r'["[END]", "\nQ:"]', ["[END]", "\nQ:"]),
        ("data.chat_template_kwargs", "{'enable_thinking': False}", {"enable_thinking": False}),
        ("data.chat_template_kwargs", '{"enable_thinking": false}', {"enable_thinking": False}),
    ],
)
def test_a_flag_takes_python_json_or_plain_text(key, text, expected):
    with loaded_config("math", [f"--config.{key}={text}"]) as config:
        value = config[key]
        assert (dict(value) if isinstance(expected, dict) else value) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("[</answer>]", "quotes"), (r"\n\nQuestion:", "quotes"), (r'["\boxed"]', "Double the backslash")],
)
def test_a_stop_string_that_lost_its_quotes_or_escapes_is_refused(text, message, tmp_path, capsys):
    assert main(["train", "quickstart", "--workdir", str(tmp_path), f"--config.sampling.stop={text}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", shipped_names())
def test_every_shipped_config_is_valid(name):
    from gfcr_jax.training._check_config import check_config
    from gfcr_jax.training._method import resolve_recipe

    with loaded_config(name) as config:
        check_config(config)
        assert resolve_recipe(config).chain.parts


def test_the_sql_config_follows_its_databases_flag(tmp_path):
    (tmp_path / "shop").mkdir()
    with sqlite3.connect(tmp_path / "shop" / "shop.sqlite") as database:
        database.executescript("create table item (price int); insert into item values (3), (4);")
    database.close()
    row = {"prompt": "Total?", "answer": "select sum(price) from item", "db_id": "shop"}
    with loaded_config("sql", [f"--config.databases={tmp_path}"]) as config:
        assert "price" in config.data.template(row)
        assert Scorer(config.reward)([row] * 2, ["select 7", "select 8"], [[]] * 2).values.tolist() == [
            [1],
            [0],
        ]
