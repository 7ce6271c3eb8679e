"""Finds a config's mistakes before a launcher asks for machines. Unlike the launchers, it imports JAX."""

import difflib
import importlib.util
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from gfcr_jax import data, models, training
from gfcr_jax.checkpoint import is_run, run_of
from gfcr_jax.cluster import Launch
from gfcr_jax.errors import UserError, require

# `os.path` throughout, because Path's methods raise for a name that is too long.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113

_log = logging.getLogger(__name__)
_ROWS_READ = 1000  # enough to show a wrong format or column, however large the file


def preflight(config: ConfigDict, job: Launch) -> list[Path]:
    """Raises `UserError` for what would stop the workers, and returns the local paths that they need."""
    training.check_config(config)
    job.hardware.check(config)
    if job.target in ("local", "slurm") and (job.workdir or "").startswith("gs://"):  # they run this Python
        require(importlib.util.find_spec("gcsfs"), "A gs:// workdir needs gcsfs: pip install gcsfs")
    data_paths = _find_data(config, job)
    model_paths, model = _find_model(config, job)
    for role, source in (training.resolve_recipe(config).chain.models or {}).items():
        if isinstance(source, str) and os.path.exists(os.path.expanduser(source)):
            model_paths += _with_its_base(os.path.expanduser(source))[0]
        elif isinstance(source, str) and not models.HUB_NAME.fullmatch(source):
            _check_only_on_workers("teacher" if role == "teacher" else "reward", source, job)
    training.check_plan(config, job.hardware, model)
    return [*model_paths, *data_paths]


def _find_data(config: ConfigDict, job: Launch) -> list[Path]:
    """The local files and folders of the data. Raises `UserError` for any that the workers would refuse."""
    require(
        config.data.train is not None, "Set config.data.train (--config.data.train=FILE) to your prompts."
    )
    options = {key: config.data.get(key) for key in ("prompt_column", "answer_column", "encoding")}
    found = []
    for key, source in _data_names(config):
        name = os.path.expanduser(source)
        folder, is_on_hub = data.dataset_location(name)
        if os.path.exists(name):
            found.append(Path(name))
            if os.path.isfile(name):
                list(itertools.islice(data.read_rows(name, **options), _ROWS_READ))
        elif os.path.isdir(folder):
            found.append(Path(folder))
        elif not (isinstance(source, str) and is_on_hub):
            _check_only_on_workers(key, name, job)
    return found


def _find_model(config: ConfigDict, job: Launch) -> tuple[list[Path], models.DecoderConfig | None]:
    """The model's folder if it is local, and its sizes if they can be read from here."""
    name = os.path.expanduser(str(config.model))
    if os.path.exists(name) or (not name.startswith("gs://") and is_run(name)):
        paths, files = _with_its_base(name)
        return paths, models.read_config(files)
    if not (isinstance(config.model, str) and models.HUB_NAME.fullmatch(name)):
        _check_only_on_workers("model", name, job)
        return [], None
    try:
        models.fetch(name, ["config.json"])
    except UserError as error:  # the workers may have a token or a network that this machine lacks
        _log.warning("The model is not checked: %s", error)
        return [], None
    return [], models.read_config(name)


def _with_its_base(name: str) -> tuple[list[Path], str]:
    """The local folders that a model or a run needs, and the Hugging Face model that has its config."""
    folder, _ = run_of(name)
    if not (is_run(name) and (identity := folder.read_identity())):
        return [Path(name)], name
    needed = [Path(each) for each in (str(folder.path), identity.model) if os.path.exists(each)]
    if identity.lora and (parent := identity.checkpoints.get("model")) and os.path.exists(parent):
        needed += _with_its_base(parent)[0]
    return needed, identity.model


def _data_names(config: ConfigDict) -> Iterator[tuple[str, str | os.PathLike[str]]]:
    """Each file, folder or Hub name in the data, with its config key."""
    for key in ("train", "eval"):
        for source in data.named_sources(key, config.data[key]).values():
            parts = data.listed_sources(source)
            yield from ((f"data.{key}", part) for part in parts if isinstance(part, str | os.PathLike))


def _check_only_on_workers(key: str, name: str, job: Launch) -> None:
    """Warns about a path that is missing here, or raises if the workers cannot have it either."""
    path = Path(name)
    beside = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []  # noqa: PTH208
    nearest = difflib.get_close_matches(path.name, beside, n=1, cutoff=0.8)
    # What the workers have under these folders comes from this machine.
    own_folders = [Path.cwd(), *([job.config.parent] if isinstance(job.config, Path) else [])]
    may_be_mounted = (
        path.is_absolute()
        and job.target != "local"
        and not any(path.is_relative_to(folder) for folder in own_folders)
        and not (nearest and job.target == "slurm")
    )
    hint = f"Did you mean {str(path.parent / nearest[0])!r}?" if nearest else "Check the path."
    require(
        name.startswith("gs://") or may_be_mounted,
        f"config.{key} is {name!r}, and there is no such file or folder. {hint} "
        "If only the workers have it, pass --skip-check.",
    )
    _log.warning("config.%s is %r, which cannot be checked from here. The workers must have it.", key, name)
