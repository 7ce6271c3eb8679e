"""Tells files, folders, Hub names and Python objects apart, and reads all but the files."""

import difflib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gfcr_jax.data._readers.encoding import check_encoding_name
from gfcr_jax.data._readers.files import read_file
from gfcr_jax.data._readers.record import Record
from gfcr_jax.errors import UserError, require

# `os.path`, because Path drops the "./" that marks a local name, and raises for a name that is too long.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113

_log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Iterable[Any]

_DATASET = re.compile(r"(?P<forced>hf:)?(?P<name>[^:@]+)(:(?P<subset>[^:@]+))?(@(?P<split>.+))?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,7}$")
_DATA_SUFFIX = re.compile(r"\.(jsonl?|ndjson|gz|[ct]sv|parquet|pq|xlsx?|arrow|txt)$", re.IGNORECASE)


def source_name(source: Source) -> str:
    """What messages call the source."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"


def source_folder(source: Source) -> Path:
    """What the paths in the source's rows are relative to."""
    name = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
    if os.path.isfile(name):
        return Path(name).parent
    return Path(next(filter(os.path.isdir, (name, dataset_location(name)[0])), ""))


def names_a_source(text: Any) -> bool:
    """Whether an item of a list reads as a file, a folder or a Hub data set, and not as a bare prompt."""
    if not isinstance(text, str):
        return isinstance(text, os.PathLike)
    if _DATA_SUFFIX.search(text) or text.startswith("gs://"):
        return "\n" not in text
    if os.path.isdir(os.path.expanduser(text)):
        return len(text) > 1
    parts = None if re.search(r"\s", text) else _DATASET.fullmatch(text)
    has_words = re.search("[A-Za-z]{2}.*/.*[A-Za-z]{2}|^hf:", text)  # unlike 1/2 and x/y
    return bool(parts and has_words and _names_hub_dataset(parts))


def dataset_location(name: str) -> tuple[str, bool]:
    """The folder or Hub name in NAME[:SUBSET][@SPLIT], and whether it would be looked for on the Hub."""
    parts = _DATASET.fullmatch(name)
    return (parts["name"], _names_hub_dataset(parts)) if parts else (name, False)


def read_source(
    source: Source, is_known_column: Callable[[str], bool], encoding: str | None
) -> Iterator[Record]:
    """Yields the source's rows as it holds them."""
    check_encoding_name(encoding)
    name = source_name(source)
    if not isinstance(source, str | os.PathLike):
        return _read_object(source, name)
    require(name.strip(), "no data is given. Name a data file, such as train.jsonl.")
    name = os.path.expanduser(name)
    if name.startswith("gs://") or (os.path.exists(name) and not os.path.isdir(name)):
        return read_file(name, is_known_column, encoding)
    require("://" not in name, f"{name}: only gs:// URLs are read. Download the file, and give its path.")
    return _read_object(_load_dataset(name, may_be_remote=isinstance(source, str)), name)


def _read_object(rows: Any, name: str) -> Iterator[Record]:
    if isinstance(rows, Mapping) and hasattr(rows, "with_format"):
        rows = _default_split(rows, name)
    if hasattr(rows, "with_format"):  # a data set that is formatted for torch or NumPy yields arrays
        has_transform = getattr(rows, "format", {}).get("type") == "custom"  # a reset would remove it too
        rows = rows if has_transform else _with_undecoded_images(rows.with_format(None))
    elif hasattr(rows, "iterrows"):  # iterating over a pandas frame would give its column names as prompts
        rows = rows.to_dict("records")
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise UserError(
            f"the data is of type {type(rows).__name__}. Give a file's path, a list of rows, "
            "a Hugging Face data set, or the name of one."
        )
    for number, row in enumerate(rows, 1):
        yield Record(f"row {number}", row)


def _with_undecoded_images(copy: Any) -> Any:
    """Has a copy of a data set give its images' bytes, which are far smaller than their pixels."""
    for feature in (getattr(getattr(copy, "info", None), "features", None) or {}).values():
        item = getattr(feature, "feature", feature)  # of a list
        if type(item).__name__ == "Image":
            item.decode = False
    return copy


def _default_split(splits: Mapping[str, Any], name: str) -> Any:
    if len(splits) == 1:
        return next(iter(splits.values()))
    names = ", ".join(splits)
    require("train" in splits, f"{name} has the splits {names}. Choose one, as NAME@SPLIT or dataset[SPLIT].")
    _log.info("%s: using the train split, out of %s.", name, names)
    return splits["train"]


def _load_dataset(name: str, may_be_remote: bool) -> Any:
    path, parts = Path(name), _DATASET.fullmatch(name)
    if os.path.isdir(path):
        location, subset, split = str(path), None, None
    elif parts and (os.path.isdir(parts["name"]) or (may_be_remote and _names_hub_dataset(parts))):
        location, subset, split = parts["name"], parts["subset"], parts["split"]
    else:
        raise UserError(f"{name}: no such file. {_suggest_file(path)}")

    is_folder = Path(location).is_dir()
    if is_folder and (table := next(Path(location).glob("*.[ct]sv"), None)):
        # The library would guess each column's type, and turn the answer 007 into 7.
        raise UserError(f"{name}: this is a folder. Name one file in it, such as {table}.")
    if is_folder:
        # An absolute path, since the library takes the bare name "pandas" for its reader of pickles.
        location = str(Path(location).resolve())
        if (script := Path(location, f"{Path(location).name}.py")).is_file():
            raise UserError(
                f"{name}: this folder has a loading script, {script.name}, and code that comes with data is "
                "never run. Name one data file in it, or export the rows as JSONL or Parquet."
            )
    kind = "this is a folder" if is_folder else "no such file"
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{name}: {kind}. To read it as a Hugging Face data set, run `pip install datasets`."
        ) from None
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise UserError(
            f"{name}: {kind}, and datasets {datasets.__version__} could run a data set's loading script. "
            "Run `pip install 'datasets>=4'`."
        )
    try:
        if any(Path(location, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(location)
            if subset or (split and not (isinstance(saved, Mapping) and split in saved)):
                raise ValueError(f"it has no {f'subset {subset!r}' if subset else f'split {split!r}'}")
            return saved[split] if split else saved
        return datasets.load_dataset(location, subset, split=split)
    except Exception as error:  # the library raises many types, for the network, the name and the files
        raise UserError(
            f"{name}: {kind}, and it did not load as a Hugging Face data set ({error}). "
            "Give a file's path, or OWNER/NAME[:SUBSET][@SPLIT]."
        ) from None


def _names_hub_dataset(parts: re.Match[str]) -> bool:
    """A mistyped path must not become a request to the Hub."""
    name = parts["name"]
    looks_remote = _HUB_NAME.fullmatch(name) and not _FILE_SUFFIX.search(name)
    return bool(parts["forced"] or (looks_remote and not Path(name).parent.is_dir()))


def _suggest_file(path: Path) -> str:
    try:
        close = difflib.get_close_matches(path.name, [entry.name for entry in path.parent.iterdir()], n=1)
    except (OSError, ValueError):
        close = []
    if close:
        return f"Did you mean {path.parent / close[0]}?"
    return "Check the path." if path.is_absolute() else f"Check the path, which is relative to {Path.cwd()}."
