import gzip
import io
import sys
import types

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from gfcr_jax import UserError
from gfcr_jax.data import read_rows

ROWS = [{"prompt": "q", "answer": "1"}]


@pytest.fixture
def hub_requests(monkeypatch, tmp_path):
    """Stands in for the `datasets` library, and records what it is asked for."""
    requests = []

    def load_dataset(name, subset, split):
        requests.append((name, subset, split))
        return ROWS

    monkeypatch.setitem(
        sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset, __version__="4.0.0")
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").touch()
    return requests


@pytest.mark.parametrize(
    ("name", "request_"),
    [
        ("owner/sums", ("owner/sums", None, None)),
        ("owner/sums-1.5:main@test", ("owner/sums-1.5", "main", "test")),
        ("owner/sums@train[:100]", ("owner/sums", None, "train[:100]")),
        ("hf:data/sums.en", ("data/sums.en", None, None)),
    ],
)
def test_hub_names(hub_requests, name, request_):
    assert list(read_rows(name)) == ROWS
    assert hub_requests == [request_]


@pytest.mark.parametrize(
    "name",
    [
        "train",
        "data/train",
        "dta/train.jsonl",
        "dta/train.jsnl",
        "./dta/train",
        "/a/b",
        "a/b/c",
        "gs:/b/a",
        "x" * 5000,
    ],
)
def test_a_mistyped_path_never_reaches_the_hub(hub_requests, name):
    with pytest.raises(UserError, match="no such file"):
        list(read_rows(name))
    assert hub_requests == []


def test_a_near_miss_is_suggested(hub_requests):
    with pytest.raises(UserError, match=r"Did you mean data/train\.jsonl"):
        list(read_rows("data/trian.jsonl"))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        list(read_rows("owner/sums"))


@pytest.mark.parametrize("source", [None, 3, {"prompt": ["a"]}, ""])
def test_things_that_are_not_data(source):
    with pytest.raises(UserError, match="file"):
        list(read_rows(source))


def test_data_set_objects_and_saved_folders(tmp_path):
    datasets = pytest.importorskip("datasets")
    train, test = (
        datasets.Dataset.from_list(ROWS),
        datasets.Dataset.from_list([{"prompt": "t", "answer": "2"}]),
    )
    splits = datasets.DatasetDict(train=train, test=test)
    splits.save_to_disk(tmp_path / "saved")
    for source in (
        train,
        train.with_format("pandas"),
        train.to_pandas(),
        train.to_iterable_dataset(),
        splits,
    ):
        assert list(read_rows(source)) == ROWS
    assert list(read_rows(tmp_path / "saved")) == ROWS
    assert next(read_rows(f"{tmp_path}/saved@test"))["prompt"] == "t"
    with pytest.raises(UserError, match="no split 'dev'"):
        list(read_rows(f"{tmp_path}/saved@dev"))
    with pytest.raises(UserError, match="the splits a, b"):
        list(read_rows(datasets.DatasetDict(a=train, b=test)))


def test_a_folder_of_tables_is_not_left_to_type_guessing(write, tmp_path):
    write("train.csv", "prompt,answer\nq,007\n")
    with pytest.raises(UserError, match=r"this is a folder.*train\.csv"):
        list(read_rows(tmp_path))


class MemoryBucket(MemoryFileSystem):
    """Stands in for Cloud Storage."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs:/"))


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(MemoryBucket, "store", {})
    monkeypatch.setattr("gfcr_jax.data._readers.files.locate", str)
    monkeypatch.setattr("gfcr_jax.data._readers.files.bucket_of", lambda path: MemoryBucket())
    return MemoryBucket()


def test_files_in_a_bucket(bucket):
    pq.write_table(pa.Table.from_pylist(ROWS), parquet := io.BytesIO())
    files = {"gs://b/a.csv.gz": gzip.compress(b"prompt,answer\nq,1\n"), "gs://b/part-0": parquet.getvalue()}
    for name, content in files.items():
        bucket.pipe_file(name, content)
    assert list(read_rows(list(files))) == ROWS * 2
    with pytest.raises(UserError, match=r"gs://b/absent\.csv: cannot read the file \(FileNotFoundError"):
        list(read_rows("gs://b/absent.csv"))


@pytest.mark.parametrize("name", ["a*.csv", "a[1].csv", "a?.csv", "zip::a1.csv", "file:a1.csv"])
def test_a_name_is_never_a_pattern(bucket, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for each, content in {"a1.csv": b"prompt\nanother\n", name: b"prompt,answer\nq,1\n"}.items():
        bucket.pipe_file(f"gs://b/{each}", content)
        (tmp_path / each).write_bytes(content)
    assert list(read_rows(name)) == list(read_rows(f"gs://b/{name}")) == ROWS


def test_a_bucket_needs_gcsfs(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UserError, match="pip install gcsfs"):
        list(read_rows("gs://b/a.csv"))


def test_no_other_url_is_opened(hub_requests):
    with pytest.raises(UserError, match="only gs:// URLs are read"):
        list(read_rows("memory://b/a.csv"))
    assert hub_requests == []
