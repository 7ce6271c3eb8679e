"""File operations that mean the same in a folder and in a `gs://` bucket."""

import contextlib
import importlib.util
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from gfcr_jax.errors import UserError, require

Row = dict[str, Any]


def locate(name: str | os.PathLike[str]) -> epath.Path:
    """The absolute form of a local or `gs://` path."""
    if str(name).startswith("gs://"):
        require(importlib.util.find_spec("gcsfs"), "A gs:// path needs gcsfs: pip install gcsfs")
        os.environ.setdefault("EPATH_USE_TF", "0")
        return epath.Path(name)
    require("://" not in str(name), f"{name} must be a local or a gs:// path.")
    return epath.Path(Path(name).expanduser().resolve())


def bucket_of(path: epath.Path) -> Any:
    """The fsspec file system of a path in a bucket, or None for a local path."""
    if not str(path).startswith("gs://"):
        return None
    import fsspec

    return fsspec.filesystem("gcs", use_listings_cache=False)  # other processes write there too


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    """Turns a failure to write into a message that names the path."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or put the storage right, "
            "then run the same command again."
        ) from None


def write_whole(path: epath.Path, text: str) -> None:
    """Replaces a file whole, or not at all."""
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


def make_durable(path: epath.Path) -> None:
    """Waits until a file, or a folder's list of names, would outlast a power cut."""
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
    """What a folder holds; nothing if it does not exist."""
    try:
        if bucket := bucket_of(folder):
            return [name.rstrip("/").rpartition("/")[2] for name in bucket.ls(str(folder), detail=False)]
        return [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return []


def files_under(folder: epath.Path) -> list[str]:
    """The regular files at any depth, as sorted paths relative to `folder`."""
    if bucket := bucket_of(folder):
        prefix = f"{str(folder).removeprefix('gs://')}/"
        found = bucket.find(str(folder))
        return sorted(name.removeprefix(prefix) for name in found if not name.endswith("/"))
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def move_file(file: epath.Path, target: epath.Path) -> None:
    if bucket := bucket_of(file):
        bucket.cp_file(str(file), str(target))
        bucket.rm_file(str(file))
    else:
        Path(file).rename(target)
        make_durable(target.parent)


def move_folder(folder: epath.Path, target: epath.Path) -> None:
    """Atomic on a disk. A bucket has no folders, so there each file is copied and then removed."""
    if bucket := bucket_of(folder):
        for name in files_under(folder):
            bucket.cp_file(str(folder / name), str(target / name))
        remove_folder(folder)
    else:
        Path(folder).rename(target)
        make_durable(target.parent)


def remove_folder(folder: epath.Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if bucket := bucket_of(folder):
            bucket.rm(str(folder), recursive=True)
        else:
            shutil.rmtree(folder)


def logged_rows(path: epath.Path) -> Iterator[tuple[Row, int]]:
    """Each whole line of a run's log, which may be growing, and the offset at which it ends."""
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
