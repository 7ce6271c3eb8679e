"""Decides which of the machine's files a sandbox shows: what Python needs, since data files hold the answers.

No prefix is shown whole. Projects live in `/usr/src`, `/usr/local/lib` and beside an interpreter's `lib`.
Editable installs are hidden. So are `.jsonl` files in `site-packages`, and all but the code of a package that
was installed from a folder or a repository.
"""

import functools
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

LAUNCHER = Path(__file__).with_name("_launcher.py").resolve()
PYTHON = Path(sys.executable).resolve()
_SYSTEM_LIBRARY_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/local/lib64")
# The loader's index, the links through which Debian finds BLAS, and the time zones.
_SYSTEM_FILES = ("/etc/ld.so.cache", "/etc/alternatives", "/usr/share/zoneinfo")
_SHARED_LIBRARY = re.compile(r".+\.so(?:\.[\w.-]+)?")
_BUILD_FILES = (".a", ".o", ".la")  # They hold no data, and are too many to hide.
_PACKAGE_CODE = (".py", ".pyc", ".pyi", ".so", ".pth", ".typed", *_BUILD_FILES)


class Mount(NamedTuple):
    """One step in building the sandbox's file system."""

    action: Literal["show", "hide", "link"]  # A link leads where it does on the machine.
    path: str


@functools.cache
def package_folders() -> list[str]:
    """The folders of installed packages. Those of editable installs are not among them."""
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return [folder for folder in folders if os.access(folder, os.R_OK)]


@functools.cache
def mounts() -> list[Mount]:
    """Returns the steps in order, each folder before what is in it."""
    # Python finds its library from its real location, which may differ from the prefix's spelling.
    prefixes = {Path(sys.base_prefix), Path(sys.base_exec_prefix), PYTHON.parent.parent}
    own_libraries = {prefix / name for prefix in prefixes for name in ("lib", sys.platlibdir)}
    standard = Path(sysconfig.get_path("stdlib"))
    standard_folders = {standard, *(folder / standard.name for folder in own_libraries)}
    packages = list(map(Path, package_folders()))
    shown = {PYTHON, LAUNCHER, *standard_folders, *packages, *map(Path, _SYSTEM_FILES), *_nix_closure()}
    if architecture := sysconfig.get_config_var("MULTIARCH"):
        shown |= {Path(folder, architecture) for folder in _SYSTEM_LIBRARY_FOLDERS}

    # A virtual environment does not use its base's packages.
    hidden = {folder / "site-packages" for folder in standard_folders}
    hidden |= {Path.cwd(), *(path for folder in packages for path in _installed_data(folder))}
    links = {path for path in map(Path, _SYSTEM_LIBRARY_FOLDERS) if path.is_symlink()}
    for folder in {*own_libraries, *map(Path, _SYSTEM_LIBRARY_FOLDERS), *_loaded_library_folders()}:
        if folder not in links and not any(map(folder.is_relative_to, shown)):
            libraries, others = _split_libraries(folder)
            # Each mount slows every start, so take the shorter way to show the libraries alone.
            shown |= set(libraries) if len(libraries) <= len(others) + 8 else {folder}
            hidden |= set(others)
    return _in_order(shown, hidden, links)


def _in_order(shown: set[Path], hidden: set[Path], links: set[Path]) -> list[Mount]:
    def through_links(path: Path) -> Path:
        link = next((link for link in links if path.is_relative_to(link)), None)
        return link.resolve() / path.relative_to(link) if link else path

    is_shown = {through_links(path): False for path in hidden} | {through_links(path): True for path in shown}
    steps = [Mount("link", str(link)) for link in sorted(links)]
    for path in sorted(is_shown):
        inherited = next((is_shown[parent] for parent in path.parents if parent in is_shown), False)
        is_change = is_shown[path] != inherited and os.access(path, os.F_OK)
        # A link inside a shown folder is left alone: what it leads to is shown or not in its own right.
        if is_change and (is_shown[path] or not path.is_symlink()):
            steps.append(Mount("show" if is_shown[path] else "hide", str(path)))
    return steps


def _split_libraries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns a folder's shared libraries, and the entries that could hold something else."""
    entries = list(folder.iterdir()) if folder.is_dir() and os.access(folder, os.R_OK) else []
    libraries = {entry for entry in entries if _SHARED_LIBRARY.fullmatch(entry.name) and not entry.is_dir()}
    others = [entry for entry in entries if entry not in libraries and entry.suffix not in _BUILD_FILES]
    return sorted(libraries), others


def _loaded_library_folders() -> set[Path]:
    """Where this process found the C and C++ libraries. Some systems keep them in the compiler's folder."""
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    return set(map(Path, re.findall(r" (/.*)/lib(?:c|stdc\+\+)\.so[\d.]*$", mapped, re.MULTILINE)))


def _installed_data(packages: Path) -> Iterator[Path]:
    """Yields the data files of the user's own packages, and the data sets that any other package brings."""
    for record in packages.glob("*.dist-info/RECORD"):
        listing = record.read_text("utf-8", errors="replace")
        if not _is_users_own(record.parent):
            if ".jsonl" in listing:  # The human-eval package has its problems and their solutions.
                data_sets = re.findall(r"^\w.*\.jsonl(?:\.gz)?(?=,)", listing, re.MULTILINE)
                yield from (packages / name for name in data_sets)
            continue
        names = [line.rsplit(",", 2)[0].strip('"') for line in listing.splitlines()]
        files = {packages / name for name in names if name[:1] not in "./" and ".dist-info/" not in name}
        libraries = {file for file in files if _SHARED_LIBRARY.fullmatch(file.name)}
        code = libraries | {file for file in files if file.suffix in _PACKAGE_CODE}
        with_code = {packages, *(parent for file in code for parent in file.parents)}
        for file in files - code:
            # A folder of nothing but data takes one mount.
            yield next(path for path in (file, *file.parents) if path.parent in with_code)


def _is_users_own(metadata: Path) -> bool:
    """Whether a package came from a folder, a file or a repository. Conda's all say so, and are not."""
    installer = metadata / "INSTALLER"
    is_condas = installer.exists() and installer.read_bytes().strip() == b"conda"
    return (metadata / "direct_url.json").exists() and not is_condas


def _nix_closure() -> list[Path]:
    """Under Nix each library has a folder of its own, in a store that also holds projects."""
    if not PYTHON.is_relative_to("/nix/store") or not shutil.which("nix-store"):
        return []
    roots = [path for path in (str(PYTHON), *package_folders()) if Path(path).is_relative_to("/nix/store")]
    query = subprocess.run(["nix-store", "--query", "--requisites", *roots], capture_output=True, check=False)
    return [Path(line) for line in os.fsdecode(query.stdout).splitlines()]
