import json
import sys

import pytest

from gfcr_jax.cli import main


@pytest.fixture
def score(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(rows, *flags):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        status = main(["score", "rows.jsonl", *flags])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def test_no_row_is_dropped(score):
    rows = [
        {"completion": r"\boxed{0}", "answer": 0},
        {"completion": r"\boxed{0}", "answer": 0},
        {"completion": [{"role": "assistant", "content": "#### 3"}], "answer": "2"},
        {"completion": "", "answer": "2"},
        {"completion": None, "answer": "2"},
        {"completion": "#### 2", "answer": None},
    ]
    status, lines, err = score(rows * 100, "--reward", "math")
    expected = [(1, "correct")] * 2 + [(0, "wrong")] + [(0, "no_answer")] * 2 + [(None, "unscorable")]
    assert status == 0
    assert [(line["reward"], line["status"]) for line in lines] == expected * 100
    assert "Mean reward 0.4000" in err


@pytest.mark.parametrize("column", ["output", "answer"])
def test_a_completion_is_never_its_own_gold(score, column):
    rows = [{column: "#### 4", "label": gold} for gold in ("4", "5", None)]
    _, lines, _ = score(rows, "--reward", "math", "--completion-column", column)
    assert [line["reward"] for line in lines] == [1, 0, None]


def test_the_files_encoding_can_be_named(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("completion,answer\n#### да,да\n", encoding="koi8-r")
    (tmp_path / "mine.py").write_text("def agrees(answer): return [answer[0] == 'да']", encoding="utf-8")
    flags = ["--reward", f"{tmp_path}/mine.py:agrees", "--encoding", "koi8-r"]
    assert main(["score", str(tmp_path / "rows.csv"), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == 1


def test_options_reach_the_built_in(score):
    rows = [{"Completion": "x = 1", "test_list": ["assert x == 1", "assert x == 2"]}]
    _, lines, _ = score(rows, "--reward", "code", "--partial-credit", "--allow-unisolated")
    assert lines == [{"reward": 0.5, "status": "partial", "detail": "passed 1 of 2 tests"}]


def test_function_from_a_file(score, tmp_path):
    (tmp_path / "mine.py").write_text("def size(completions, k): return [len(completions[0]) * k[0]]")
    _, lines, _ = score(
        [{"text2": "abc", "k": 2}], "--reward", "mine.py:size", "--completion-column", "text2"
    )
    assert lines == [{"reward": 6, "status": "scored"}]


def test_a_function_prints_to_stderr_and_gets_the_ids_column(score, tmp_path):
    source = "print('loaded')\ndef size(completion_ids): print('called'); return [len(completion_ids[0])]"
    (tmp_path / "mine.py").write_text(source)
    _, lines, err = score([{"completion": "a", "completion_ids": [5, 6]}], "--reward", "mine.py:size")
    assert lines == [{"reward": 2, "status": "scored"}]
    assert "loaded\ncalled" in err
    assert "gets empty lists" in score([{"completion": "a"}], "--reward", "mine.py:size")[2]


def test_answers_in_an_unusual_column_are_pointed_out(score):
    assert "--answer-column" in score([{"completion": "1", "gt": "1"}], "--reward", "math")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("maths", "no reward 'maths'"),
        ("math --partial-credit", "applies only to --reward code"),
        ("math --timeout 0", "above 0"),
        ("math --completion-column output", "no `output` column"),
        ("missing.py:f", "does not exist"),
        ("good.py:g", "has no `g`. It has: f"),
        ("bad.py:f", "bad.py:2 raised ZeroDivisionError"),
    ],
)
def test_mistakes_exit_2(score, tmp_path, flags, message):
    (tmp_path / "good.py").write_text("def f(): pass")
    (tmp_path / "bad.py").write_text("\n1 / 0")
    status, lines, err = score([{"completion": "1", "answer": "1"}], "--reward", *flags.split())
    assert (status, lines) == (2, [])
    assert message in err
