"""Tells several sources from one source's rows, and gives each source a name."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gfcr_jax.data._readers.sources import Source, names_a_source
from gfcr_jax.data._rows.columns import PROMPT_TIERS, fold
from gfcr_jax.errors import require

_PROMPT_COLUMNS = {name for tier in PROMPT_TIERS for name in tier}


def listed_sources(source: Source) -> list[Source]:
    """The files or data sets that a list names. Any other source, a list of rows included, is one."""
    if not isinstance(source, list | tuple) or not source:
        return [source]
    if all(hasattr(item, "with_format") or hasattr(item, "iterrows") for item in source):
        return list(source)
    if not all(isinstance(item, str | os.PathLike) for item in source):
        return [source]
    # If one item is a file, all are taken for files. A mistyped name is then an error, and not a prompt.
    has_a_file = any(not isinstance(x, str) or ("." in x and os.path.isfile(x)) for x in source)  # noqa: PTH113
    return list(source) if has_a_file or all(map(names_a_source, source)) else [source]


def named_sources(key: str, value: Any) -> dict[str, Source]:
    """What the config's `key` ("train" or "eval") holds. A lone source takes the key's name.

    In a list of files, each source is named after its file, or by its whole path if two names would clash.
    Iterators become lists, so that they can be read again.
    """
    if value is None:
        return {}
    if _is_by_name(key, value):
        sources = {str(name): value[name] for name in sorted(value, key=str)}
        require(sources, f"data.{key} is an empty dict. Give a source for each name.")
        for name, source in sources.items():
            require(source is not None, f"data.{key} has None for {name!r}. Give it a source, or remove it.")
            require(
                not (fold(name) in _PROMPT_COLUMNS and _is_a_column(source)),
                f"data.{key} is a dict, which names sources, but {name!r} looks like a column. Give a list "
                "of rows, or datasets.Dataset.from_dict(...). If it is a source, choose another name.",
            )
    elif (listed := listed_sources(value))[0] is value:
        sources = {key: value}
    else:
        sources = dict(zip(_names(key, listed), listed, strict=True))
    return {name: list(each) if isinstance(each, Iterator) else each for name, each in sources.items()}


def _is_by_name(key: str, value: Any) -> bool:
    """A Hugging Face dict of splits is one source for training, which must not take in its test split."""
    is_dict = hasattr(value, "items") and not hasattr(value, "iterrows")  # a ConfigDict is no Mapping
    return is_dict and not (key == "train" and hasattr(value, "with_format"))


def _is_a_column(source: Any) -> bool:
    is_list = isinstance(source, list | tuple) and listed_sources(source)[0] is source
    return is_list and not any(isinstance(row, Mapping) for row in source)


def _names(key: str, sources: Sequence[Source]) -> list[str]:
    if not isinstance(sources[0], str | os.PathLike):
        return [f"{key}_{number}" for number in range(1, len(sources) + 1)]
    paths = list(map(str, sources))
    repeated = next((path for index, path in enumerate(paths) if path in paths[:index]), None)
    require(repeated is None, f"data.{key} lists {repeated} twice. Remove one; data.weights sets the shares.")
    stems = [Path(path).name.split(".")[0] for path in paths]
    return stems if all(stems) and len(set(stems)) == len(stems) else paths
