"""`gfcr.export`."""

import os
from typing import Literal

import jax.numpy as jnp

from gfcr_jax import models
from gfcr_jax.checkpoint._trained import checkpoint_path, load_trained, run_of
from gfcr_jax.errors import require


def export(
    workdir: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    step: int | Literal["best"] | None = None,
    adapter_only: bool = False,
    dtype: str = "float32",
    base_model: str | None = None,
) -> None:
    """Writes a run's checkpoint as a Hugging Face folder, with tokenizer and chat template.

    Args:
        workdir: The run.
        out: A new or empty folder.
        step: The checkpoint's step, or "best". By default the newest.
        adapter_only: For a LoRA run, write a PEFT adapter in place of the merged model.
        dtype: Of the written weights. "bfloat16" halves the size, but rounds small updates away.
        base_model: Where the model that the run started from is now, if it has moved.
    """
    require("://" not in str(out), f"Cannot export to {out}. Export to a local folder, and then copy that.")
    checkpoint = checkpoint_path(workdir, step)
    policy, params, base = load_trained(checkpoint, dtype=jnp.float32, base_model=base_model)
    require(
        not (adapter_only and base.checkpoint),
        f"These adapters belong on {base.checkpoint}, which PEFT cannot read. Export that first, and name "
        "the result as the base model (--base-model). Or export the merged model.",
    )
    config = run_of(checkpoint)[0].read_config() or {}
    models.save(
        policy.model(params),
        out,
        source=base.name,
        adapter_only=adapter_only,
        dtype=dtype,
        image_options=config.get("data", {}).get("image_options"),
    )
