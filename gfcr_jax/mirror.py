"""Local copies of a bucket's files, for libraries that read only from a disk."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import filelock

from gfcr_jax.errors import UserError, require
from gfcr_jax.storage import bucket_of, details_under, locate

_BYTES_AT_ONCE = 2**26


def mirrored(url: str, patterns: Sequence[str]) -> Path:
    """A local folder with current copies of a `gs://` folder's files that match the glob `patterns`."""
    remote = locate(url)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gfcr_jax", "buckets")
    root = cache / hashlib.sha256(str(remote).encode()).hexdigest()[:16]
    files, generations = root / "files", root / "generations"
    try:
        found = details_under(remote)
        require(found, f"There are no files under {url}. Check the path, which must be a folder's.")
        wanted = [name for name in found if _matches(name, patterns)]
        files.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(root / "lock"):  # a host's processes all start at once
            for path in [path for path in files.rglob("*") if path.is_file()]:
                name = path.relative_to(files).as_posix()
                # An object gets a new generation whenever it is written.
                if name not in found or (generations / name).read_text() != found[name]["generation"]:
                    path.unlink()
            for name in (name for name in wanted if not (files / name).exists()):
                with bucket_of(remote).open(f"{remote}/{name}") as source, (root / "part").open("wb") as part:
                    shutil.copyfileobj(source, part, _BYTES_AT_ONCE)
                for folder in (files, generations):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (generations / name).write_text(found[name]["generation"])
                (root / "part").replace(files / name)
    except OSError as error:
        raise UserError(
            f"Cannot copy {url} to {cache}: {error}. Check that this machine's Google Cloud account may list "
            "and read it, and that the disk has room. XDG_CACHE_HOME moves the copy."
        ) from None
    return files


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """Anchored at the folder, so that no name in a subfolder, or that leads out of it, passes for another."""
    return any(PurePosixPath(f"/{name}").match(f"/{pattern}") for pattern in patterns)
