"""Small files that stand for far more than the limits allow, read under a cap on memory."""

import decimal
import gzip
import json
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gfcr_jax import UserError
from gfcr_jax.data import _limits, read_rows

MIB = 2**20
# On top of what the imports have mapped, which differs a lot between machines.
CAPPED_COMMAND = """
import pathlib, resource, sys
import gfcr_jax.data._readers.parquet
from gfcr_jax.cli import main
mapped = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
sys.exit(main(["data", sys.argv[1]]))
"""
TOO_LONG = "67,108,864 characters. Shorten or split it"
TOO_MANY = "8,388,608 values. Shorten or split it"
EXPANDS = "256 MiB, or 200 times its size on disk.*uncompressed JSONL"


def gzipped(start, piece, megabytes):
    """Members of a gzip file may follow one another, so one megabyte is compressed once."""
    member = gzip.compress(piece * (MIB // len(piece)))
    return lambda path: path.write_bytes(gzip.compress(start) + member * megabytes)


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


def parquet(columns, **options):
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False} | options
    return lambda path: pq.write_table(pa.table(columns()), path, **options)


def one_list(values):
    return {"prompt": ["q", "q"], "tests": pa.ListArray.from_arrays([0, 0, len(values)], values)}


def large_pages():
    return {"prompt": pa.chunked_array([pa.array(["x" * 8 * MIB])] * 33)}


FIRST_ROW = b'{"prompt": "q"}\n'
PAST_A_LIMIT = {
    "long.jsonl.gz": (gzipped(FIRST_ROW + b'{"prompt": "', b"x", 70), f"line 2: .*{TOO_LONG}"),
    "comment.jsonl.gz": (gzipped(FIRST_ROW + b"# ", b"x", 70), f"line 2: .*{TOO_LONG}"),
    "dense.jsonl.gz": (gzipped(FIRST_ROW + b'{"a": [', b"0,", 70), f"line 2: .*{TOO_MANY}"),
    "lists.jsonl.gz": (gzipped(FIRST_ROW + b'{"a": [', b"[],", 70), f"line 2: .*{TOO_MANY}"),
    "deep.jsonl.gz": (gzipped(FIRST_ROW + b'{"a": ', b"[", 70), "line 2: .*100 levels. Flatten it"),
    "long.csv.gz": (gzipped(b"prompt\n", b"x", 70), f"line 2: .*{TOO_LONG}"),
    "dense.csv.gz": (gzipped(b"prompt,answer\n", b"ab,", 30), f"line 2: .*{TOO_MANY}"),
    "open.csv.gz": (gzipped(b'prompt\n"', b"x" * 999 + b"\n", 70), f"line 2: .*{TOO_LONG}. Or close"),
    "endless.jsonl.gz": (gzipped(FIRST_ROW, b" ", 10_000), f"line 2: .*{EXPANDS}"),
    "pages.parquet": (
        parquet(large_pages, use_dictionary=False, write_batch_size=1),
        f".*{EXPANDS}",
    ),
    "dictionary.parquet": (parquet(lambda: {"prompt": repeated("x" * MIB, 50_000)}), f"row 257: .*{EXPANDS}"),
    "listed.parquet": (parquet(lambda: one_list(repeated("x" * MIB, 50_000))), f"row 2: .*{TOO_LONG}"),
    "dense.parquet": (
        parquet(lambda: one_list(pa.array(np.zeros(9 * MIB, np.int8)))),
        f"row 2: .*{TOO_MANY}",
    ),
}
PAST_A_LIMIT["nulls.parquet"] = (parquet(lambda: {"prompt": pa.nulls(40 * MIB, pa.string())}), f".*{EXPANDS}")
PAST_A_LIMIT["zeros.parquet"] = (
    parquet(lambda: one_list(pa.array(np.zeros(200 * MIB, np.int8)))),
    f".*{EXPANDS}",
)
QUICK = {"long.jsonl.gz", "deep.jsonl.gz", "dictionary.parquet"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in PAST_A_LIMIT]
)
def test_a_file_past_a_limit_is_refused_within_a_gigabyte(name, tmp_path, monkeypatch):
    write, message = PAST_A_LIMIT[name]
    write(tmp_path / name)
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # The others reserve a gigabyte at once.
    command = [sys.executable, "-c", CAPPED_COMMAND, name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2, done.stderr
    assert re.fullmatch(f"gfcr data: {name}[,:] {message}.*\n", done.stderr)


def test_a_damaged_column_in_the_footer_does_not_abort_the_process(tmp_path):
    pq.write_table(pa.table({"prompt": ["q"]}), path := tmp_path / "a.parquet", store_schema=False)
    # In the schema, the column becomes required. Its statistics still count nulls.
    optional, required = b"\x25\x02\x18\x06prompt", b"\x25\x00\x18\x06prompt"
    path.write_bytes(path.read_bytes().replace(optional, required))
    done = subprocess.run([sys.executable, "-m", "gfcr_jax", "data", path], capture_output=True, text=True)
    assert done.returncode == 2 and "damaged" in done.stderr


def test_a_row_group_larger_than_a_batch_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("gfcr_jax.data._readers.parquet._BATCH_BYTES", 5000)
    rows = [{"prompt": f"q{n}", "answer": "7", "tests": [f"t{n}", "same"]} for n in range(3000)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", dictionary_pagesize_limit=1000)
    assert list(read_rows(tmp_path / "a.parquet")) == rows


def nested(levels):
    value = 1
    for _ in range(levels):
        value = [value]
    return value


@pytest.mark.parametrize(
    "source",
    [
        lambda path, value: [{"prompt": "q", "extra": value}],
        lambda path, value: path.write_text(json.dumps({"prompt": "q", "extra": value})) and path,
        lambda path, value: [{"prompt": "q", "reward_model": json.dumps({"ground_truth": value})}],
    ],
    ids=["python", "json", "json in a cell"],
)
def test_nesting_is_read_up_to_the_limit_and_no_further(source, tmp_path):
    assert len(list(read_rows(source(tmp_path / "a.jsonl", nested(99))))) == 1
    with pytest.raises(UserError, match=r"(row|line) 1: .*limit of 100 levels"):
        list(read_rows(source(tmp_path / "a.jsonl", nested(100))))


def test_a_python_row_that_holds_itself_or_one_list_many_times_is_refused():
    row = {"prompt": "q"}
    row["self"] = row
    with pytest.raises(UserError, match=r"row 1: .*100 levels"):
        list(read_rows([row]))
    with pytest.raises(UserError, match=f"row 1: .*{TOO_MANY}"):
        list(read_rows([{"prompt": "q", "table": [[0] * MIB] * 1000}]))


def test_commas_in_json_text_are_not_values(tmp_path):
    row = {"prompt": "q", "answer": None, "stdin": "," * (_limits.MAX_ROW_VALUES + 1)}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert list(read_rows(tmp_path / "a.jsonl")) == [row]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt" + "," * 2**14 + "\nq\n", "line 1: .*16,384 columns. Remove"),
        ("a.jsonl", '{"prompt": "q", "answer": ' + "9" * 5000 + "}", "line 1: .*4,300 digits. Put it in"),
        ("a.csv", "prompt\n[{'role': 'user'}" + " " * MIB + "]", "line 2: .*1,048,576 characters.*as JSON"),
    ],
    ids=["columns", "digits", "cell"],
)
def test_the_lesser_limits(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{name}, {message}"):
        list(read_rows(tmp_path / name))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "column_encoding": {"prompt": "DELTA_BYTE_ARRAY"}},
        {
            "row_group_size": 2,
            "data_page_version": "2.0",
            "write_page_index": True,
            "write_page_checksum": True,
        },
    ],
    ids=["dictionary", "delta", "groups"],
)
def test_measuring_parquet_leaves_every_kind_of_column_as_it_is(options, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    table = pa.table(
        {
            "prompt": ["a", "b", "c"],
            "answer": pa.array([None] * 3, pa.string()),
            "chat": [chat, None, []],
            "meta": [{"tags": [["x"], []], "n": 1}, None, {"tags": None, "n": None}],
            "pairs": pa.array([[("k", "v")], None, []], pa.map_(pa.string(), pa.string())),
            "large": pa.array([["x"], [], ["y", None]], pa.large_list(pa.large_string())),
            "fixed": pa.array([[1, 2]] * 3, pa.list_(pa.int8(), 2)),
            "level": pa.array(["easy", None, "easy"]).dictionary_encode(),
            "json": pa.array(['{"a": 1}', None, "[]"], pa.json_()),
            "amount": [decimal.Decimal("1.50"), None, decimal.Decimal("0.01")],
            "raw": [b"\xff", None, b""],
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", **options)
    assert list(read_rows(tmp_path / "a.parquet")) == table.to_pylist()
