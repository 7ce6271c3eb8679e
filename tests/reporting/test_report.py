import subprocess
import sys
import types

import pytest

import gfcr_jax as gfcr
from gfcr_jax.cli import main
from gfcr_jax.reporting._browser import groups_of
from gfcr_jax.reporting._ledger import token_ledger
from gfcr_jax.reporting._logs import read_logs
from gfcr_jax.step._sample import _cut
from tests.reporting.logs import rollout, rows, write_run
from tests.support import ListRows, make_host


@pytest.mark.slow
def test_the_command_prints_the_diagnosis_and_writes_the_page(tmp_path, capsys):
    healthy = write_run(tmp_path / "a" / "run", rows(20))
    cut = write_run(tmp_path / "b" / "run", rows(20, lambda step: {"completions/clipped_ratio": 0.5}))
    assert main(["report", str(healthy), str(cut)]) == 0
    printed = capsys.readouterr().out
    assert "a/run: No findings in 20 steps.\nb/run: 1 finding in 20 steps.\n" in printed
    assert "Truncation (Generate), steps 10 to 20: 50% of rollouts" in printed
    assert "config.sampling.max_new_tokens = 64" in printed
    assert "Truncation (Generate)" in (healthy / "report.html").read_text()


def test_the_ledger_adds_up(tmp_path):
    metrics = rows(10, lambda step: {"tokens/generated": 1030, "tokens/in_flight": 30 * step})
    (run,) = read_logs([write_run(tmp_path / "run", metrics)])
    assert token_ledger(run) == {
        "Trained": 7000,
        "Flat, or out of the loss": 2000,
        "Truncated, and no gradient": 500,
        "Dropped": 500,
        "Still in flight": 300,
    }


def test_a_token_is_stale_only_if_the_weights_changed_since(tmp_path):
    metrics = rows(4, lambda step: {"updates": int(step == 1)})
    logged = [rollout(4, ("old", "sampled", 0), ("new", "sampled", 1), ("tool", "environment", 0))]
    (run,) = read_logs([write_run(tmp_path / "run", metrics, logged)])
    assert [span.kind for span in groups_of(run)[0]["rollouts"][0]["spans"]] == [
        "stale",
        "sampled",
        "environment",
    ]


@pytest.mark.parametrize("steps", [0, 3])
def test_a_run_that_is_being_written_is_shown_as_it_stands(steps, tmp_path):
    folder = write_run(tmp_path / "run", rows(steps))
    for name in ("metrics", "rollouts"):
        with (folder / f"{name}.jsonl").open("a") as file:
            file.write('{"step": 4, "rew')
    assert f"the run is at step {steps}." in gfcr.report(folder).html


def test_a_long_run_gives_a_small_page_that_has_its_latest_rollouts(tmp_path):
    logged = [rollout(step, (f"<{step}>" + "x" * 20_000, "sampled", step)) for step in range(1, 1001)]
    page = gfcr.report(write_run(tmp_path / "run", rows(1000), logged)).html
    assert len(page) < 1_000_000
    assert "&lt;1&gt;" in page and "&lt;1000&gt;" in page


def test_a_group_too_large_to_show_is_still_counted_in_full(tmp_path):
    logged = [rollout(1, correct=index >= 27) for index in range(40)]
    page = gfcr.report(write_run(tmp_path / "run", rows(1), logged)).html
    assert "13 of 40 correct; the first 32 are shown" in page
    assert page.count('<div class="rollout ') == 32


def test_spans_add_up_to_the_text_though_one_ends_inside_a_character():
    tokenizer = types.SimpleNamespace(
        decode=lambda each: [bytes(ids).decode(errors="replace") for ids in each]
    )
    assert _cut(make_host(ListRows([{}]), tokenizer), list("a€b".encode()), [2, 3]) == ["a", "€b"]


@pytest.mark.slow
def test_mistakes_are_named(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "holds no run" in capsys.readouterr().err
    edited = write_run(tmp_path / "edited", rows(1), [{"step": 1, "spans": [{}]}])
    assert main(["report", str(edited)]) == 2
    assert "a line that training did not write" in capsys.readouterr().err
    assert main(["report", str(write_run(tmp_path / "rewritten", [{"step": 1.5}]))]) == 2
    assert "no line that training wrote" in capsys.readouterr().err
    whole = write_run(tmp_path / "whole", rows(1))
    assert main(["report", str(whole), "--out", str(whole / "metrics.jsonl" / "page.html")]) == 2
    assert "page.html" in capsys.readouterr().err


def test_a_report_leaves_jax_unloaded_so_that_it_cannot_take_a_runs_accelerator(tmp_path):
    code = "import sys, gfcr_jax; gfcr_jax.report(sys.argv[1]); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, write_run(tmp_path / "run", rows(2))]).returncode == 0
