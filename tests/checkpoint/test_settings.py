"""`config.json`: what it holds, what counts as a change, and what a changed config may do to a run."""

import copy
import datetime
import functools
import json
import math
import re
import shutil
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import gfcr_jax as gfcr
from gfcr_jax import UserError, quickstart
from gfcr_jax.checkpoint._describe import describe
from gfcr_jax.checkpoint._run_folder import Identity, RunFolder
from gfcr_jax.cli import main
from gfcr_jax.reporting._changes import in_words
from gfcr_jax.training._config_record import ConfigRecord
from gfcr_jax.training._job import Job
from tests.checkpoint.support import lines
from tests.support import small_config

SECRET = "q8Zr1xLm0Tb7Wc3Vn5Kd"


def settings(**keys):
    return ConfigRecord.of(Job(small_config(**keys)))


def stored(each):
    return json.loads(json.dumps(each.record()))


def continued(record, step, **keys):
    return settings(**keys).after(record, step, small_config(**keys))


def defined(source, name="reward"):
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return scope[name]


def with_greso(**options):
    return lambda config: gfcr.recipes.grpo(config).add(gfcr.control.greso(**options))


def test_the_record_has_every_key_and_the_chains_parts_with_their_arguments():
    record = stored(settings(pipeline=with_greso(target_hard=0.37), optimizer__learning_rate=0.25))
    assert record.keys() >= set(gfcr.default_config()) and record["sampling"]["max_new_tokens"] == 24
    assert (record["optimizer"]["learning_rate"], record["data"]["train"]) == (0.25, "24 rows")
    assert [part["name"] for part in record["chain"]] == ["greso", "sync", "rewards", "group_advantage"]
    assert record["chain"][0]["arguments"]["target_hard"] == 0.37


@pytest.mark.parametrize("stage", ["generate", "filter", "control", "replay", "objectives"])
def test_every_shipped_part_records_its_arguments(stage):
    for name in getattr(gfcr, stage).__all__:
        factory = getattr(getattr(gfcr, stage), name)
        returns = getattr(factory, "__annotations__", {}).get("return")
        if returns in (gfcr.Transform, gfcr.objectives.Objective):
            assert hasattr(factory, "__wrapped__"), name


def test_no_secret_is_written(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", SECRET)

    class Grader:
        def __init__(self):
            self.k, self.headers = SECRET, {"X": SECRET}

        def __call__(self, completions, **columns):
            return [0.0] * len(completions)

    other = SECRET[::-1]
    config = small_config(
        reward=[
            gfcr.rewards.judge(f"http://localhost:9/{other}/v1?key={other}", model="m", api_key=other),
            Grader(),
            functools.partial(lambda completions, k: [0.0], k=other),
            lambda completions, k=other: [float(bool(other))],
        ],
    )
    with config.unlocked():
        config.wandb_api_key, config.mine = other, {"hfToken": other, "level": "hard"}
        config.api_keys, config.secrets = [other], {"judge": other}
        config.keys_by_host = {"a": {"b": other}}
        config.note = f"{SECRET} https://me:{other}@localhost/a?sig={other} sk-{other}"
    text = json.dumps(ConfigRecord.of(Job(config)).record())
    assert SECRET not in text and other not in text and '"hard"' in text


def test_a_new_key_for_the_judge_is_no_change():
    first, second = (
        describe(gfcr.rewards.judge("http://localhost:9/v1", model="m", api_key=key))
        for key in (SECRET, SECRET[1:])
    )
    assert first == second != describe(gfcr.rewards.judge("http://localhost:9/v1", model="n", api_key=SECRET))


REWARD = """
LIMIT, calls, seen = 5, 0, []
def helper(text):
    return len(text) < LIMIT and text in {"a", "b", "c"}
def reward(completions, scale=1.0):
    global calls
    calls += 1
    seen.extend(completions)
    return [scale * helper(text) for text in completions]
"""


@pytest.mark.parametrize("edit", [("= 5", "= 6"), ("<", ">"), ("scale=1.0", "scale=2.0"), ('"c"', '"d"')])
def test_an_edit_to_a_function_or_to_what_it_reads_is_a_change(edit):
    assert describe(defined(REWARD)) != describe(defined(REWARD.replace(*edit)))


ORDINARY = """
import argparse, dataclasses, re, tempfile, time, uuid
ARGS, MARK, ANSWER_TOKEN = argparse.Namespace(p=1.0), re.compile("a.b"), "<answer>"
BEGAN, LOG = time.time(), f"{tempfile.mktemp()}/{time.time()}-{uuid.uuid4()}-{time.strftime('%Y%m%d-%H%M%S')}"
@dataclasses.dataclass
class Stats:
    WEIGHTS = {"a": 1}
    calls: int = 0
    def weight(self):
        return self.WEIGHTS["a"]
stats = Stats()
def reward(completions):
    stats.calls += 1
    value = stats.weight()
    if MARK.search(completions[0] + ANSWER_TOKEN + LOG + str(BEGAN)):
        value += ARGS.p
        value -= 0.5
    return [value]
"""


@pytest.mark.parametrize(
    "edit",
    [
        ("p=1.0", "p=0.25"),
        ('"a.b"', '"a.b", re.S'),
        ("<answer>", "<solution>"),
        ('"a": 1', '"a": 2'),
        ("        value -= 0.5", "    value -= 0.5"),
    ],
)
def test_settings_count_wherever_they_are_kept_but_clocks_and_counters_do_not(edit):
    reward = defined(ORDINARY)
    before = describe(reward)
    reward(["a"])
    assert describe(reward) == before == describe(defined(ORDINARY))
    assert before != describe(defined(ORDINARY.replace(*edit)))


def test_comments_and_a_functions_own_records_are_no_change():
    reward = defined(REWARD)
    before = describe(reward)
    reward(["a"])
    assert describe(reward) == before == describe(defined("# A note.\n\n" + REWARD))


def test_whatever_a_function_holds_can_be_written():
    loop = {(1, 2): jax.random.key(0), None: np.ones((9, 9)), 3: {object(), "a"}, "mock": mock.MagicMock()}
    loop |= {"itself": loop, "nan": math.nan, "rows": [{"n": str(n)} for n in range(300_000)], "b": b"\xff"}
    text = json.dumps(describe(lambda: loop), allow_nan=False)
    assert "300,000 items" in text and len(text) < 1000


@pytest.mark.slow
def test_a_function_reads_the_same_in_another_process(tmp_path):
    file = tmp_path / "script.py"
    file.write_text(f"{REWARD}\nfrom gfcr_jax.checkpoint._describe import describe\nprint(describe(reward))")
    printed = subprocess.run([sys.executable, file], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(describe(defined(REWARD)))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"optimizer__learning_rate": 0.5}, "optimizer.learning_rate: 0.001 -> 0.5"),
        ({"optimizer__learning_rate": optax.constant_schedule(1.0)}, "optimizer.learning_rate: 0.001 ->"),
        ({"pipeline": with_greso(target_hard=0.3)}, "chain.greso.target_hard: 0.2 -> 0.3"),
        ({"pipeline": "april"}, "-> april + rewards + group_advantage"),
        ({"reward": gfcr.filter.reward(quickstart.reward, correct_at=0.5)}, "correct_at: 1.0 -> 0.5"),
        ({"objective": "dapo"}, "objective: None -> 'dapo'"),
        ({"sampling__stop": ["="]}, "sampling.stop: None -> ['=']"),
        ({"steps": 2}, "steps: 3 -> 2"),
        ({"token_budget": 10}, "token_budget: None -> 10"),
    ],
)
def test_a_change_to_what_is_trained_is_named_with_both_ways_forward(keys, words):
    first = {"pipeline": with_greso(target_hard=0.2)}
    later = continued(stored(settings(**first)), 1, **first | keys)
    with pytest.raises(UserError, match=f"(?s){re.escape(words)}.*--workdir DIR.*--workdir runs/a"):
        later.review("runs/a", 1, is_finished=False, may_change=False)
    later.review("runs/a", 1, is_finished=False, may_change=True)


@pytest.mark.parametrize("pipeline", ["grpo", "train_long_think_short"])
def test_a_longer_run_and_other_housekeeping_go_on(pipeline):
    keys = {"steps": 9, "checkpoint__keep": 5, "log__groups": 3, "data__eval": quickstart.problems("eval", 4)}
    later = continued(stored(settings(pipeline=pipeline)), 3, pipeline=pipeline, **keys)
    later.review("runs/a", 3, is_finished=False, may_change=False)
    assert "steps: 3 -> 9" in map(in_words, later.changes)


def test_another_spelling_of_a_pipeline_is_no_change():
    assert continued(stored(settings(pipeline="Dr. GRPO")), 1, pipeline="dr_grpo").changes == []


def test_a_change_that_no_checkpoint_holds_is_forgotten():
    second = stored(continued(stored(settings()), 1, sampling__top_k=5))
    third = stored(continued(second, 2, sampling__top_k=9))
    assert [(each["from_step"], each["after"]) for each in third["changes"]] == [(2, 5), (3, 9)]
    assert continued(third, 2, sampling__top_k=5).changes == second["changes"]
    assert continued(third, 1).changes == []


def test_a_key_that_is_newer_than_the_run_had_its_default():
    record = stored(settings())
    for key in "top_k", "kv_bytes", "attention":
        del record["sampling"][key]
    assert continued(record, 1).changes == []


CONFIG = """
from tests.support import small_config, quickstart

def get_config():
    return small_config(steps=1, data__eval=quickstart.problems("train", 2))
"""


@pytest.mark.slow
def test_a_run_never_answers_for_another_config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CONFIG)
    run, lower = tmp_path / "runs" / "mine-dr_grpo", "--config.optimizer.learning_rate=1e-4"

    def train(*flags):
        status = main(["train", "mine.py", "--config.pipeline=Dr. GRPO", *flags])
        return status, capsys.readouterr().err

    status, said = train()
    assert status == 0 and "2 prompt(s) of the evaluation set 'eval' are in data.train too" in said
    assert [path.name for path in run.parent.iterdir()] == [run.name]
    first = {path: path.read_bytes() for path in run.glob("*.json*")}
    for flags, words in (([], "--workdir runs"), (["--workdir", str(run)], "raise config.steps above 1")):
        status, said = train(lower, *flags)
        assert status == 2 and "optimizer.learning_rate: 0.001 -> 0.0001" in said
        assert words in said.replace(f"{tmp_path}/", "")
    assert first == {path: path.read_bytes() for path in run.glob("*.json*")}

    # Without its evaluation set, it still leaves out the same prompts.
    status, said = train(lower, "--workdir", str(run), "--config.steps=2", "--config.data.eval=None")
    assert status == 0 and "From step 2, the run continues with other settings" in said
    metrics = lines(run / "metrics.jsonl")[1:]
    assert [line["learning_rate"] for line in metrics] == pytest.approx([1e-3, 1e-4])
    assert [line["prompts/epoch"] for line in metrics] == pytest.approx([4 / 22, 8 / 22])
    report = gfcr.report(run)
    assert "From step 2, optimizer.learning_rate: 0.001 -&gt; 0.0001" in report.html
    assert "From step 2, optimizer.learning_rate: 0.001 -> 0.0001" in str(report)


def test_a_resumed_run_gives_its_template_the_date_on_which_it_began(stand_in_model, tmp_path):
    model = shutil.copytree(stand_in_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}{{ mark }}"
    )
    config = small_config(model=str(model), data__train=list("abcd"), reward=lambda completions: [])
    began = datetime.datetime(2001, 2, 3)
    folder = RunFolder(tmp_path / "run")
    with folder.held():
        unknown = dict.fromkeys(("model", "model_fingerprint", "data_fingerprint"), "")
        folder.begin(Identity(**unknown, model_traits={}, lora=None, seed=0, began=began))
    assert folder.saved_identity() is None
    (tmp_path / "run" / "checkpoints" / "1").mkdir(parents=True)
    plain = Job(config, earlier=folder.saved_identity())
    config = copy.deepcopy(config)
    config.data.chat_template_kwargs = {"mark": "!"}
    marked = Job(config, earlier=folder.saved_identity())
    assert plain.tokenizer.spell(plain.training_set().tokens).startswith("03 Feb 2001 a03")
    assert marked.tokenizer.spell(marked.training_set().tokens).startswith("03 Feb 2001 a!")
    assert plain.data_fingerprint != marked.data_fingerprint
