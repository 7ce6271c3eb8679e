"""Seeded property tests of the file readers."""

import csv
import gzip
import io
import json
import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gfcr_jax import UserError
from gfcr_jax.data import read_rows
from gfcr_jax.data._digest import content_digest

seeded = settings(
    max_examples=int(os.environ.get("GFCR_FUZZ_EXAMPLES", 100)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
PIECES = [
    *"[]{}\"'\\,;|\t\n\r :#-.1é\ufeff\x1a\0",
    *("prompt", "answer", "messages", "reward_model", "ground_truth", "data", "role", "content"),
    *('{"prompt": ', '"answer": ', '{"data": [', "[{'role': ", "1e999", "NaN", "\\ud83d", "```", "---"),
]
NAMES = ["prompt", "Prompt", "question", "messages", "answer", "gold", "reward_model", "ground_truth", "data"]
NAMES += ["role", "content", "from", "value", "text", "instruction", "input", "tool_calls", ""]
soup = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


def trees(leaves):
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4)
        ),
        max_leaves=8,
    )


values = trees(st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(PIECES))


def read_or_refuse(path):
    try:
        for row in read_rows(path):
            assert isinstance(row["prompt"], str | list) and isinstance(row["answer"], str | None)
            content_digest(row["prompt"], row)
    except UserError as error:
        assert str(error).startswith(str(path))


@seeded
@given(
    name=st.sampled_from(["a.csv", "a.tsv", "a.json", "a.jsonl", "a"]),
    start=st.sampled_from(["", "prompt,answer\n", "prompt\treward_model\n", '{"prompt": "q"}\n']),
    text=soup,
    encoding=st.sampled_from(["utf-8", "utf-16", "utf-16-le", "cp1252"]),
)
def test_any_text_gives_rows_or_a_user_error(write, name, start, text, encoding):
    read_or_refuse(write(name, (start + text).encode(encoding, errors="ignore")))


@seeded
@given(st.dictionaries(st.sampled_from(NAMES), values | values.map(repr), max_size=4), st.booleans())
def test_any_json_gives_rows_or_a_user_error(write, row, has_prompt):
    read_or_refuse(write("a.jsonl", [{"prompt": "q"} | row if has_prompt else row]))


@seeded
@given(st.booleans(), st.integers(0, 2000), st.binary(min_size=1, max_size=3))
def test_damaged_parquet_and_gzip_give_rows_or_a_user_error(write, is_parquet, at, junk):
    rows = [{"prompt": "q", "answer": 1.5, "tests": ["a", "b"]}] * 3
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO(), store_schema=False)
    content = buffer.getvalue() if is_parquet else gzip.compress(json.dumps(rows).encode(), mtime=0)
    at %= len(content)
    read_or_refuse(write("a", content[:at] + junk + content[at + len(junk) :]))


cells = st.lists(st.sampled_from([*"\"',;|\t\n \\#1é\u2028", "answer", "---"]), max_size=8).map("".join)


@seeded
@given(
    pairs=st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_comes_back_as_it_was_written(write, pairs, delimiter, quoting):
    rows = [{"prompt": f"q{prompt}", "answer": "7", "note": note} for prompt, note in pairs]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert list(read_rows(write("a.csv", text.getvalue()))) == rows


@seeded
@given(
    extras=st.lists(
        trees(st.none() | st.integers() | st.floats(allow_nan=False) | soup), min_size=1, max_size=3
    ),
    layout=st.sampled_from(["lines", "array", "document"]),
    escape=st.booleans(),
)
def test_json_comes_back_as_it_was_written(write, extras, layout, escape):
    rows = [{"prompt": "q", "answer": "7", "extra": extra} for extra in extras]
    documents = {"lines": rows, "array": [rows], "document": [{"data": rows}]}[layout]
    text = "\n".join(json.dumps(document, ensure_ascii=escape) for document in documents)
    assert list(read_rows(write("a.json", text))) == rows


@pytest.mark.parametrize("piece", [*'[{\\1 ",-', "[]", "1.", '\\"'])
def test_a_long_run_takes_linear_time(write, piece):
    run = piece * 300_000  # Quadratic work on this takes minutes.
    places = {
        "a.jsonl": ["%s", '{"prompt": "q", "answer": %s}', '{"prompt": "%s"}', '{"prompt": "q", "%s": 1}'],
        "a.csv": ["%s!\n", "prompt|answer\n%s!|1\n", "prompt;answer\nq;%s!\n", "prompt\n[{'role': %s\n"],
    }
    for name, forms in places.items():
        for form in forms:
            started = time.process_time()
            read_or_refuse(write(name, form % run))
            assert time.process_time() - started < 10
