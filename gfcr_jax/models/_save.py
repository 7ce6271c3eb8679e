"""Writing a model as a Hugging Face folder, or its adapters as a PEFT one."""

import contextlib
import functools
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from gfcr_jax.errors import UserError, require
from gfcr_jax.models._checkpoint import INDEX, local_tensor_names, write_checkpoint, write_tensors
from gfcr_jax.models._config_json import export_settings
from gfcr_jax.models._decoder import Decoder
from gfcr_jax.models._families import WRAPPERS, Wrapper
from gfcr_jax.models._files import NameOrFolder, fetch, read_settings, write_json
from gfcr_jax.models._lora import EXPERTS, merged_kernel, projections
from gfcr_jax.models._names import HEAD, NamedParam, named_params, projection_name
from gfcr_jax.models._stored_names import Tensor, to_stored
from gfcr_jax.models._tokenizer_files import TOKENIZER_PATTERNS, copy_tokenizer, write_image_options

_DTYPES = ("float32", "bfloat16", "float16")


def save(
    model: Decoder,
    out_folder: str | os.PathLike[str],
    *,
    source: NameOrFolder | None = None,
    adapter_only: bool = False,
    dtype: str = "float32",
    image_options: dict[str, Any] | None = None,
) -> None:
    """Writes a folder that transformers 4 and 5 can load. It appears whole or not at all.

    Shards are about 4 GB. The config has the RoPE layouts of both versions, and no `auto_map`. With a
    `source`, the generation config lists every EOS id of the model and the tokenizer.

    Args:
        model: the model. LoRA adapters are merged into the written weights.
        out_folder: a new or empty folder.
        source: the name or folder that the model was loaded from. Its config keys, tokenizer, chat
            template and generation config are carried over. Without it, only config and weights are written.
        adapter_only: write the LoRA adapters in PEFT's format instead of the whole model.
        dtype: "float32", "bfloat16" or "float16". The 16-bit types round small updates away.
        image_options: as in `data.image_options`. They become the defaults of the written image processor.

    Raises:
        UserError: if the folder is in use or cannot be written, or the arguments do not fit the model.
    """
    require(dtype in _DTYPES, f"Cannot export as {dtype!r}. Choose from {', '.join(_DTYPES)}.")
    with _staged(Path(out_folder).expanduser()) as folder:
        source_settings = None if source is None else read_settings(source)
        settings = export_settings(model.config, source_settings, dtype)
        repeat_head = False
        if source is not None:
            source_folder = fetch(source, [*TOKENIZER_PATTERNS, INDEX])
            copy_tokenizer(source_folder, folder, settings)
            repeat_head = model.config.tie_embeddings and HEAD in local_tensor_names(source_folder)
        wrapper = WRAPPERS.get((source_settings or {}).get("model_type", ""))
        if image_options:
            require(source is not None, "image_options need the `source` whose image processor they change.")
            write_image_options(source_folder, folder, image_options)
        if adapter_only:
            _write_adapter(model, folder, source, dtype, wrapper)
        else:
            _write_merged(model, folder, dtype, repeat_head, wrapper if model.tower else None)
            write_json(folder / "config.json", settings)


def _write_merged(
    model: Decoder, folder: Path, dtype: str, repeat_head: bool, wrapper: Wrapper | None
) -> None:
    entries = {entry.name: entry for entry in named_params(model)}
    if repeat_head:  # some tied checkpoints, such as Qwen3's, store the embedding under both names
        entries[HEAD] = NamedParam(HEAD, model.embedding)

    @functools.lru_cache(maxsize=1)  # for experts that are stored apart
    def merged(name: str) -> np.ndarray:
        _, param, kernel_of = entries[name]
        tensor = np.asarray(param[...], np.float32)
        if kernel_of is not None and (adapter := kernel_of.adapter) is not None:
            tensor = merged_kernel(tensor, adapter.a[...], adapter.b[...], adapter.alpha)
        return _cast(name, tensor if kernel_of is None else tensor.swapaxes(-1, -2), dtype)

    ours = {
        name: Tensor(name, each.stored_shape, functools.partial(merged, name))
        for name, each in entries.items()
    }
    tensors = to_stored(ours, model.config, wrapper)
    sizes = {name: math.prod(tensor.shape) * jnp.dtype(dtype).itemsize for name, tensor in tensors.items()}
    write_checkpoint(folder, sizes, lambda name: tensors[name].read())


def _write_adapter(
    model: Decoder, folder: Path, source: NameOrFolder | None, dtype: str, wrapper: Wrapper | None
) -> None:
    # PEFT names modules as the loaded model does, and would adapt a vision tower's projections too.
    root = wrapper.module if wrapper else "model"
    adapted = [(index, name, linear.adapter) for index, name, linear in projections(model) if linear.adapter]
    require(
        all(name != EXPERTS for _, name, _ in adapted),
        "PEFT has no form for an adapter on each expert's gate and up. Export the merged model instead.",
    )
    adapters = {
        f"{root}.layers.{index}.{projection_name(model.layers[index], name)}": adapter
        for index, name, adapter in adapted
    }
    require(adapters, "The model has no LoRA adapter to write on its own. Export the whole model instead.")
    tensors = {}
    for prefix, adapter in adapters.items():
        for part, param in (("lora_A", adapter.a), ("lora_B", adapter.b)):
            name = f"base_model.model.{prefix}.{part}.weight"
            tensors[name] = _cast(name, np.asarray(param[...]).T, dtype)
    write_tensors(folder / "adapter_model.safetensors", tensors)

    base = None if source is None else os.fspath(source)
    if base is not None and (path := Path(base).expanduser()).is_dir():
        base = str(path.resolve())  # PEFT may be run from another directory
    targets = sorted({prefix.rpartition(".")[2] for prefix in adapters})
    first = next(iter(adapters.values()))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": first.rank,
        "lora_alpha": first.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": rf"{re.escape(root)}\..*\.({'|'.join(targets)})"
        if wrapper or model.config.num_experts
        else targets,
    }
    write_json(folder / "adapter_config.json", settings)


def _cast(name: str, tensor: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = tensor.astype(jnp.dtype(dtype), order="C", copy=False)
    if not np.isfinite(cast).all():
        if np.isfinite(tensor).all():
            raise UserError(f"{name} has values too large for {dtype}. Export as bfloat16 or float32.")
        raise UserError(f"{name} holds NaN or infinity. Export a checkpoint from before training diverged.")
    return cast


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A scratch folder whose content becomes `out` if the block succeeds, and is removed if not."""
    try:
        existed = out.exists()
        if existed and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"{out} already exists and is not an empty folder. Choose another, or empty it.")
        # An existing folder may be a mount point or the working directory, so it is filled, not replaced.
        scratch = (out if existed else out.parent) / f".partial-{uuid.uuid4().hex[:8]}"
        scratch.mkdir(parents=True)
        try:
            yield scratch
            if existed:
                # The config goes last: without it, no loader mistakes a partial export for a model.
                for path in sorted(scratch.iterdir(), key=lambda path: path.name.endswith("config.json")):
                    path.rename(out / path.name)
            else:
                scratch.rename(out)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot write {out} ({error}). Check its permissions and free space.") from error
