"""Between the names of `_names` and the tensors that a checkpoint really has.

Those differ in two ways. A language model beside a vision tower has a prefix. And our three arrays of a
layer's experts, `[E, out, in]` each, are stored apart for each expert, or with gate and up joined.
"""

import collections
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from gfcr_jax.models._checkpoint import WeightFiles
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._families import Wrapper
from gfcr_jax.models._names import TOWER
from gfcr_jax.vision import tower_name

_GRANITE = {
    "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "mlp.gate.weight": "block_sparse_moe.router.layer.weight",
}
_ALSO_READ = {"mlp.experts.": "block_sparse_moe.experts.", "mlp.gate.": "block_sparse_moe.router."}
# Gemma's tower, the layer that Qwen3.5 drafts with, and a table of Llama 2's that follows from the config.
_UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|mtp)\..*|.*rotary_emb\.inv_freq")
_PREFIX = re.compile(r"^(language_model\.)?(model\.(language_model\.|text_model\.)?)?")
_APART = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.weight)")
_JOINED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_OURS = re.compile(r"(.*\.experts)\.(gate|up|down)_proj\.weight")


class Tensor(NamedTuple):
    """One that has not been read yet."""

    label: str  # for messages
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def then(self, function: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        shape = function(np.broadcast_to(0, self.shape)).shape
        return Tensor(self.label, shape, lambda: function(self.read()))


def from_stored(files: WeightFiles, config: DecoderConfig) -> dict[str, Tensor]:
    """The checkpoint's tensors under our names. Those that the model has no use for are left out."""
    tensors, apart = {}, collections.defaultdict[str, dict[int, Tensor]](dict)
    for stored, shape in files.shapes.items():
        tensor, name = Tensor(stored, shape, functools.partial(files.read, stored)), _text_name(stored)
        if _UNUSED.fullmatch(stored):
            continue
        if in_tower := tower_name(stored):
            if config.tower:  # a language model may be asked for by itself
                tensors[TOWER + in_tower] = tensor
        elif found := _APART.fullmatch(name):
            apart[f"{found[1]}.{found[3]}"][int(found[2])] = tensor
        elif (found := _JOINED.fullmatch(name)) and len(shape) == 3:
            if shape[1:] != _joined_shape(config, found[2]) and config.family.experts_stored == "transposed":
                tensor = tensor.then(_transposed)
            parts = found[2].split("_")
            for index, part in enumerate(parts):
                pick = functools.partial(_piece, index, len(parts))
                tensors[f"{found[1]}.{part}_proj.weight"] = tensor.then(pick)
        else:
            tensors[name] = tensor
    return tensors | {name: _stacked(by_expert) for name, by_expert in apart.items()}


def to_stored(
    tensors: Mapping[str, Tensor], config: DecoderConfig, wrapper: Wrapper | None
) -> dict[str, Tensor]:
    """The inverse of `from_stored`, in the layout that transformers saves the family in."""
    stored, form = {}, config.family.experts_stored
    for name, tensor in tensors.items():
        if not (found := _OURS.fullmatch(name)):
            stored[name] = tensor
        elif form == "apart":
            for index in range(config.num_experts):
                stored[f"{found[1]}.{index}.{found[2]}_proj.weight"] = tensor.then(operator.itemgetter(index))
        elif found[2] != "up":
            part = "down" if found[2] == "down" else "gate_up"
            if part == "gate_up":
                tensor = _joined(tensor, tensors[f"{found[1]}.up_proj.weight"])
            # transformers takes a square matrix as it comes.
            is_turned = form == "transposed" and tensor.shape[1] != tensor.shape[2]
            stored[f"{found[1]}.{part}_proj"] = tensor.then(_transposed) if is_turned else tensor

    def renamed(name: str) -> str:
        for ours, theirs in _GRANITE.items() if form == "granite" else ():
            name = name.replace(ours, theirs)
        if wrapper is None:
            return name
        if name.startswith(TOWER):
            return name.replace(TOWER, "" if wrapper.stored_as == "model" else "model.", 1)
        return re.sub(r"^model\.", f"{wrapper.stored_as}.", name)

    return {renamed(name): tensor for name, tensor in stored.items()}


def _text_name(stored: str) -> str:
    name = _PREFIX.sub(lambda prefix: "model." if prefix[2] else "", stored)
    for ours, theirs in (*_GRANITE.items(), *_ALSO_READ.items()):
        name = name.replace(theirs, ours)
    return name


def _joined_shape(config: DecoderConfig, part: str) -> tuple[int, int]:
    return (
        (config.hidden_size, config.mlp_size) if part == "down" else (2 * config.mlp_size, config.hidden_size)
    )


def _piece(index: int, count: int, joined: np.ndarray) -> np.ndarray:
    return np.array_split(joined, count, axis=1)[index]


def _transposed(stack: np.ndarray) -> np.ndarray:
    return stack.swapaxes(1, 2)


def _joined(gate: Tensor, up: Tensor) -> Tensor:
    experts, inner, hidden = gate.shape
    return Tensor(
        gate.label, (experts, 2 * inner, hidden), lambda: np.concatenate([gate.read(), up.read()], axis=1)
    )


def _stacked(by_expert: dict[int, Tensor]) -> Tensor:
    """Its first axis ends at the first expert that is missing or of another shape, and so will not fit."""
    first, count = next(iter(by_expert.values())), 0
    while count in by_expert and by_expert[count].shape == first.shape:
        count += 1
    label = re.sub(r"experts\.\d+", "experts.*", first.label)
    return Tensor(label, (count, *first.shape), lambda: np.stack([by_expert[i].read() for i in range(count)]))
