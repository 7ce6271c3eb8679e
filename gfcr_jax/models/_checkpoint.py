"""Reading and writing safetensors checkpoints, a tensor or a shard at a time."""

import contextlib
import glob
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
import safetensors.numpy

from gfcr_jax.errors import UserError, require
from gfcr_jax.models._files import NameOrFolder, fetch, read_json, write_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Export holds one shard in host memory.
MAX_SHARD_BYTES = 4 * 10**9

_CONVERT = (
    "Pickled weights (pytorch_model.bin) and GGUF are not supported: load the model in transformers and "
    "call `save_pretrained` to convert it."
)
_FLOAT_TYPES = ("F32", "BF16", "F16", "F64")


class WeightFiles:
    """The tensors of a model's safetensors files. Only the headers are read until a tensor is asked for."""

    def __init__(self, name_or_folder: NameOrFolder):
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for path in _weight_files(name_or_folder):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(name)
                    if header.get_dtype() not in _FLOAT_TYPES:
                        raise UserError(
                            f"{path} stores {name} as {header.get_dtype()}. "
                            "Quantised weights are not supported; use the unquantised model."
                        )
                    if name in self._files:
                        raise UserError(f"Both {self._files[name]} and {path} hold {name}. Keep only one.")
                    self.shapes[name], self._files[name] = tuple(header.get_shape()), path

    def read(self, name: str) -> np.ndarray:
        # Opened afresh, so that mapped pages are released after each tensor instead of adding up.
        with _opened(self._files[name]) as file:
            return file.get_tensor(name)


def local_tensor_names(folder: Path) -> set[str]:
    """The names in a folder's checkpoint, or none if it has not been downloaded."""
    if (folder / WEIGHTS).is_file():
        with _opened(folder / WEIGHTS) as file:
            return set(file.keys())
    return set(_weight_map(folder)) if (folder / INDEX).is_file() else set()


def write_checkpoint(folder: Path, sizes: dict[str, int], read: Callable[[str], np.ndarray]) -> None:
    """Writes one file, or numbered shards and their index.

    `sizes` has each tensor's size in bytes, by name. `read` is called for one shard's tensors at a time.
    """
    split = huggingface_hub.split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_SHARD_BYTES,
    )
    for file_name, names in split.filename_to_tensors.items():
        write_tensors(folder / file_name, {name: read(name) for name in names})
    if split.is_sharded:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors may leave its file private, so it is given the permissions of an ordinary new file.
    path.touch()
    mode = path.stat().st_mode
    # safetensors writes an array's buffer in memory order, which would scramble a transposed view.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    with contextlib.suppress(OSError):  # mounted buckets have no permissions to set
        path.chmod(mode)


def _weight_files(name_or_folder: NameOrFolder) -> list[Path]:
    # Exact names, because repositories often hold a second copy of the weights in another format.
    folder = fetch(name_or_folder, [WEIGHTS, INDEX])
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    require((folder / INDEX).is_file(), f"{name_or_folder} has no {WEIGHTS} or {INDEX}. {_CONVERT}")
    names = sorted(set(_weight_map(folder).values()))
    folder = fetch(name_or_folder, [glob.escape(name) for name in names])
    return [folder / name for name in names]


def _weight_map(folder: Path) -> dict[str, str]:
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise UserError(f"{folder / INDEX} has no weight_map. Download the model again.")
    for name in weight_map.values():
        # Links are not resolved, because every file in the Hub's cache is a link out of its folder.
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise UserError(
                f"{folder / INDEX} names {name!r:.80}, which is not a file in the model's folder. "
                "Put the weights beside the index, and list them by their bare names."
            )
        if not name.endswith(".safetensors"):
            raise UserError(f"{folder / INDEX} names {name!r:.80}, which is not safetensors. {_CONVERT}")
    return weight_map


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"{path} is missing or is not a whole safetensors file ({error}). "
            "Download it again; in a git clone, run `git lfs pull`."
        ) from error
