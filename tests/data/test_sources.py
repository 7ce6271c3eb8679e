import sys
import types

import pytest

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
    ["train", "data/train", "dta/train.jsonl", "dta/train.jsnl", "./dta/train", "/a/b", "a/b/c", "x" * 5000],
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
