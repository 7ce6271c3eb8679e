import gzip
import json
import os
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gfcr_jax import UserError
from gfcr_jax.cli import main
from gfcr_jax.data import read_rows
from gfcr_jax.data._readers import json_rows

ROWS = [
    {"prompt": 'Zoë pays €3, then €4; "how much"?', "answer": "007"},
    {"prompt": "One\nTwo ", "answer": "1.50"},
]
CSV = 'prompt,answer\n"Zoë pays €3, then €4; ""how much""?",007\n"One\nTwo ",1.50\n'
SEMICOLONS = 'prompt;answer\n"Zoë pays €3, then €4; ""how much""?";007\n"One\nTwo ";1.50\n'
TSV = 'prompt\tanswer\nZoë pays €3, then €4; "how much"?\t007\n"One\nTwo "\t1.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=2)
CLEAN = {"a.csv": CSV, "b.csv": SEMICOLONS, "a.tsv": TSV, "a.jsonl": JSONL, "a.json": ARRAY}
WAYS_TO_SAVE = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
    "fenced": lambda text: f"```\n{text}\n```\n".encode(),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_files_as_people_save_them(write, name, way):
    assert list(read_rows(write(name, WAYS_TO_SAVE[way](CLEAN[name])))) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Sums, week 3\nExported,2024-01-01\n,\nprompt,answer\nq,1\n,\n"),
        ("a.csv", "Problem\nprompt,answer\nq,1\n"),
        ("a.csv", "sep=;\nprompt;answer;;\nq;1;;\n"),
        ("a.csv", 'prompt , answer\nq , "1"\n'),
        ("a.csv", "prompt,answer\nq,1\n\ufeffprompt,answer\n"),
        ("a.txt", '{"prompt": "q", "answer": "1"}'),
        ("a.jsonl", '// a note\n{"prompt": "q",\n "answer": "1"},\n{}\n'),
        ("a.json", '{"version": 2, "data": [{"prompt": "q", "answer": "1"}]}'),
    ],
)
def test_layout_around_the_rows_is_ignored(write, name, text):
    assert list(read_rows(write(name, text))) == [{"prompt": "q", "answer": "1"}]


def test_tsv_without_quoting_keeps_its_quotation_marks(write):
    rows = read_rows(write("a.tsv", 'prompt\tanswer\n"Hi" has how many letters?\t2\n'))
    assert next(rows)["prompt"] == '"Hi" has how many letters?'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b}\n{"prompt": "c"}\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b', "line 2: .* cut short"),
        ("a.jsonl", '{"prompt": "\\sqrt{2}"}\n', "line 1: .* backslash twice"),
        ("a.jsonl", '{"prompt": "a",}\n', "line 1: .* Remove the comma"),
        ("a.jsonl", '{"prompt": "a", "answer": 1, "answer": 2}', "line 1: the key 'answer' appears twice"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1: .* surrogate"),
        ("a.jsonl", '{"task": "a", "tests": [{"input": "1", "output": "2"}]}', "line 1: no prompt column"),
        pytest.param("a.jsonl", '{"prompt": ' + "[" * 100_000, "line 1: .* nested too deeply", id="deep"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "ends after row 2"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": 3}]', r"row 2 \(line 2\): the prompt is 3"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nadd 1, 2,3\n', "line 4: 3 cells, but the header names 2"),
        ("a.csv", "prompt,answer,\nadd 1, 2,3\n", "line 2: 3 cells"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "prompt,answer\na\n", "line 2: the row ends before its 'answer' cell"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "line 1: 2 columns are named 'answer'"),
        ("a.csv", "q,kind\na,number\nb,text\nc,number\n", "no prompt column .* 'q', 'kind'"),
        ("a.csv", "prompt\ncafé\ncafé".encode()[:-1], "line 3: the text is not valid utf-8"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", b"prompt\na\0b\n", "has NUL or control bytes"),
        ("a.csv", "prompt\né\0b\n", "line 2: there is a NUL byte"),
        ("a.xlsx", b"PK\x03\x04", "Excel workbook"),
        ("a.parquet", b"PAR1 and no more", "Parquet file is damaged"),
        pytest.param("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "gzip data is damaged", id="gzip"),
    ],
)
def test_broken_files_name_the_row_and_the_cause(write, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(read_rows(write(name, content)))


def test_doubtful_values_are_kept_with_a_warning(write, caplog):
    assert next(read_rows(write("a.csv", "prompt;answer\nq;3,5\n")))["answer"] == "3,5"
    assert next(read_rows(write("a.jsonl", r'{"prompt": "q", "answer": "\frac12"}')))["answer"] == "\x0crac12"
    assert len(list(read_rows(write("a.csv", "prompt,answer\nq,3\nTotal,3\n")))) == 2
    assert "line 3: 'Total' is read as data" in caplog.text
    assert "decimal comma" in caplog.text and "lost its backslash" in caplog.text


def test_parquet_keeps_types_and_short_floats(tmp_path):
    table = pa.table({"problem": ["q"], "target": pa.array([0.1], pa.float32()), "tests": [["a", "b"]]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert list(read_rows(tmp_path / "a.parquet")) == [
        {"prompt": "q", "answer": "0.1", "problem": "q", "target": 0.1, "tests": ["a", "b"]}
    ]


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(CSV.encode(),), daemon=True).start()
    assert list(read_rows(pipe)) == ROWS


seeded = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@seeded
@given(
    prompts=st.lists(st.text('ab"\\\n\u2028é[]{},#').map("q".__add__), min_size=1, max_size=4),
    indent=st.sampled_from([None, 1]),
    as_array=st.booleans(),
    chunk=st.integers(1, 40),
)
def test_json_rows_survive_any_chunk_boundary(write, monkeypatch, prompts, indent, as_array, chunk):
    monkeypatch.setattr(json_rows, "_CHUNK_CHARACTERS", chunk)
    rows = [{"prompt": prompt, "answer": None, "level": -1.5e-9} for prompt in prompts]
    note = f"\n// {'a long note, ' * 9}"
    text = "\n".join(json.dumps(value, indent=indent) + note for value in ([rows] if as_array else rows))
    assert list(read_rows(write("a.json", text))) == rows


@seeded
@given(
    name=st.sampled_from(list(CLEAN)),
    at=st.integers(0, 120),
    cut=st.integers(0, 9),
    junk=st.binary(max_size=4),
)
def test_damage_gives_rows_or_a_user_error(write, name, at, cut, junk):
    content = CLEAN[name].encode()
    try:
        list(read_rows(write(name, content[:at] + junk + content[at + cut :])))
    except UserError as error:
        assert name in str(error)


def test_the_command_prints_one_valid_json_object_a_line(write, capsys):
    path = write("a.jsonl", [{"q": "é\u2028b", "gt": 4, "score": float("nan")}])
    assert main(["data", str(path), "--prompt-column", "q", "--answer-column", "gt"]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert json.loads(line) == {"prompt": "é\u2028b", "answer": "4", "q": "é\u2028b", "gt": 4, "score": None}
    assert main(["data", str(path)]) == 2
    assert "data.prompt_column or --prompt-column" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "Problems, 2024\n\nQuestion,Answer\nx,007\n",
        "Title:,Questions\nQuestion,Answer\nx,007\n",
        "| question | answer |\n|---|:---:|\n| x | 007 |\n",
    ],
)
def test_titles_and_rules_are_not_rows(text, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    assert [(row["prompt"], row["answer"]) for row in read_rows(tmp_path / "table.csv")] == [("x", "007")]


@pytest.mark.parametrize("prompt", ["3 \times 4", "\text{cm}", "(1 \right)"])
def test_latex_read_as_a_tab_or_a_return_is_reported(prompt, caplog):
    list(read_rows([prompt]))
    assert "lost its backslash" in caplog.text
