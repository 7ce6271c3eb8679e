"""File operations that mean the same in a folder and in a `gs://` bucket."""

import contextlib
import importlib.util
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from etils import epath

from gfcr_jax.errors import UserError, require

Row = dict[str, Any]


def locate(name: str | os.PathLike[str]) -> epath.Path:
    """The absolute form of a local or `gs://` path."""
    if str(name).startswith("gs://"):
        require(importlib.util.find_spec("gcsfs"), "A gs:// path needs gcsfs: pip install gcsfs")
        os.environ.setdefault("EPATH_USE_TF", "0")
        import gfcr_jax.cloud_storage  # noqa: F401 (gcsfs takes a second to import)

        return epath.Path(name)
    require("://" not in str(name), f"{name} must be a local or a gs:// path.")
    return epath.Path(Path(name).expanduser().resolve())


def bucket_of(path: epath.Path) -> Any:
    """The fsspec file system of a path in a bucket, or None for a local path."""
    return fsspec.filesystem("gcs") if str(path).startswith("gs://") else None


def _file_system(path: epath.Path) -> Any:
    return bucket_of(path) or fsspec.filesystem("file")


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    """Turns a failure to write into a message that names the path."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or fix the storage, "
            "then run the same command again."
        ) from None


def write_whole(path: epath.Path, text: str) -> None:
    """Replaces a file atomically."""
    if bucket_of(path):
        path.write_text(text)
        return
    unfinished = Path(f"{path}.tmp")
    try:
        unfinished.write_text(text, encoding="utf-8")
        make_durable(epath.Path(unfinished))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def make_folder(path: epath.Path) -> None:
    """A bucket needs no folders, and an account with only an object role may not ask whether it exists."""
    if not bucket_of(path):
        path.mkdir(parents=True, exist_ok=True)


def make_durable(path: epath.Path) -> None:
    """Flushes a file, or a folder's entries, to disk."""
    if bucket_of(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Some network file systems cannot do this for a folder.
        with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def names_in(folder: epath.Path) -> list[str]:
    """The names of a folder's entries. A missing folder has none."""
    try:
        return [Path(entry).name for entry in _file_system(folder).ls(str(folder), detail=False)]
    except FileNotFoundError:
        return []


def files_under(folder: epath.Path) -> list[str]:
    """The regular files and links at any depth, as sorted paths relative to `folder`."""
    return sorted(details_under(folder))


def details_under(folder: epath.Path) -> dict[str, dict[str, Any]]:
    """What the file system says of each of `files_under(folder)`."""
    prefix = f"{str(folder).removeprefix('gs://')}/"
    found = _file_system(folder).find(str(folder), detail=True, on_error="raise")
    files = {name: info for name, info in found.items() if info["type"] == "file" or info.get("islink")}
    inside = (name for name in files if name.startswith(prefix) and not name.endswith("/"))
    return {name.removeprefix(prefix): files[name] for name in inside}


def move(source: epath.Path, target: epath.Path) -> None:
    """Moves a file or a folder. That is atomic on a disk, but not in a bucket."""
    # Not fsspec's `mv`: on a disk it may copy, which is not atomic, and in a bucket it reads paths as globs.
    if not (bucket := bucket_of(source)):
        Path(source).rename(target)
        make_durable(target.parent)
    elif bucket.isdir(str(source)):
        for name in files_under(source):
            bucket.cp_file(str(source / name), str(target / name))
        remove_folder(source)
    else:
        bucket.cp_file(str(source), str(target))
        bucket.rm_file(str(source))


def remove_folder(folder: epath.Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        _file_system(folder).rm(str(folder), recursive=True)


def logged_rows(path: epath.Path) -> Iterator[tuple[Row, int]]:
    """Each complete line of a run's log, with the offset of its end. The log may still be growing."""
    if not path.exists():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if line[-1:] == b"\n" and isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row, end
