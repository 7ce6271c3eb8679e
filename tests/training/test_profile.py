"""Warm starts, the token budget and the listing of replay stores, through the commands."""

import datetime
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.checkpoint._profile import profile_text, read_profile
from gfcr_jax.cli import main
from gfcr_jax.step._warm_start import warm_start
from gfcr_jax.testing import ScriptedRun
from gfcr_jax.training._job import Job
from tests.support import coin, known, make_context, scripted, small_config


def warmed(*selectors, history, **options):
    run = ScriptedRun(
        *selectors,
        gfcr.generate.sync(),
        gfcr.filter.reward(scripted),
        prompts=len(history.samples),
        **options,
    )
    run.state = jax.jit(lambda state: warm_start(run.collector, state, history, make_context(run.spec)))(
        run.state
    )
    return run


def test_a_profile_reaches_every_selector_as_one_group_a_prompt():
    history = known([8, 8, 2, 64, 0, 64], [8, 0, 1, 1, 0, 63])
    run = warmed(gfcr.control.greso(), gfcr.control.vade(), history=history, outcomes=0, group_size=8)
    greso, vade = (run.state.transforms[name] for name in ("greso", "vade"))
    assert greso.streak.tolist() == [1, 1, 0, 0, 0, 0]
    assert (vade.successes.tolist(), vade.failures.tolist()) == ([8, 0, 1, 1, 0, 7], [0, 8, 1, 7, 0, 1])


@pytest.mark.slow
def test_skipping_pays_in_the_first_epoch():
    mixed = np.arange(400) % 4 == 3
    right = coin(lambda prompt: jnp.array([0, 1, 0, 0.5])[prompt % 4])
    run = warmed(gfcr.control.greso(explore=0.1), history=known(8, 4 * mixed), outcomes=right, groups=8)
    assert np.mean([mixed[run.step()[0].prompt_id] for _ in range(10)]) > 0.6
    assert run.state.cursor.epoch == 0


def test_a_profile_goes_by_content_and_names_its_bad_lines(tmp_path):
    rows, path = quickstart.problems("train", 6), tmp_path / "profile.jsonl"
    first, second = (Job(small_config(data__train=each)).training_set() for each in (rows[:4], rows[:1:-1]))
    text = profile_text(known([4, 4, 0, 8], [0, 1, 0, 3], [0, 2.0, 0, 7.5]), first)
    path.write_text(text.replace("\n", "\r\n\n"), encoding="utf-8-sig")
    for source in (path, tmp_path):
        found = read_profile(source, second)
        assert [each.tolist() for each in jax.tree.leaves(found)] == [
            [0, 0, 8, 0],
            [0, 0, 3, 0],
            [0, 0, 7.5, 0],
        ]
    for bad, message in [
        (text.replace('"correct": 1', '"correct": 5'), "line 2"),
        (text + "{", "line 4"),
        (text.split("\n")[0], "none of the 1"),
    ]:
        path.write_text(bad)
        with pytest.raises(gfcr.UserError, match=message):
            read_profile(path, second)
    with pytest.raises(gfcr.UserError, match="gfcr profile"):
        gfcr.train(small_config(warm_start=tmp_path / "missing"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.full
def test_profile_then_train_within_a_budget_then_list_the_store(tmp_path, capsys):
    def command(*arguments):
        assert main([*map(str, arguments)]) == 0
        return capsys.readouterr().out.splitlines()

    profile, workdir = tmp_path / "profile.jsonl", tmp_path / "run"
    counts = json.loads(command("profile", "quickstart", profile, "--config.eval.max_prompts=8")[0])
    lines = [json.loads(line) for line in profile.read_text().splitlines()]
    assert [line["prompt"] for line in lines] == [row["prompt"] for row in quickstart.problems("train")]
    assert counts["all_wrong"] == sum(line["correct"] == 0 for line in lines) > 0
    assert main(["profile", "quickstart", str(profile)]) == 2

    file = tmp_path / "config.py"
    file.write_text(
        "import gfcr_jax as gfcr\nfrom gfcr_jax.configs import quickstart\n"
        "def get_config():\n    config = quickstart.get_config()\n"
        "    config.pipeline = lambda c: gfcr.recipes.ar3po(c).add(gfcr.control.greso())\n"
        "    return config\n"
    )
    train = (
        "train",
        file,
        "--workdir",
        workdir,
        f"--config.warm_start={profile}",
        "--config.token_budget=40000",
    )
    command(*train)
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    assert rows[1]["greso/skip_probability"] > 0.1
    assert rows[-2]["total/tokens/generated"] < 40_000 <= rows[-1]["total/tokens/generated"]
    assert "eval/accuracy" in rows[-1]
    profile.unlink()
    command(*train)  # it has spent its budget, and needs the profile no more
    assert len((workdir / "metrics.jsonl").read_text().splitlines()) == len(rows)
    assert (
        read_profile(
            workdir, Job(small_config(data__train=quickstart.problems("train"))).training_set()
        ).success_rate.mean()
        > 0.3
    )

    stored = [json.loads(line) for line in command("replay", file, "--workdir", workdir)]
    gold = {row["prompt"]: row["answer"] for row in quickstart.problems("train")}
    for each in stored:
        assert (quickstart.final_answer(each["completion"]), each["outcome"]) == (gold[each["prompt"]], 1)
        assert each["policy_versions"] == [sum(row.get("updates", 0) > 0 for row in rows[: each["step"]])]
        assert abs(datetime.datetime.fromisoformat(each["time"]).timestamp() - rows[each["step"]]["time"]) < 1
    assert (
        0 < sum(each["reuses"] for each in stored) <= sum(row.get("reuse_correct/groups", 0) for row in rows)
    )
    assert main(["replay", "quickstart", "--workdir", str(workdir)]) == 2
