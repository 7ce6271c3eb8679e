"""What the commands that rebuild the tiny base models share."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import tokenizers
from flax import nnx
from tqdm import trange

from gfcr_jax import models


def parse_arguments(module: str, description: str | None) -> argparse.Namespace:
    """The command's `out` and `seed`."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"{args.out} is not an empty folder")
    return args


def pretrain(
    config: models.DecoderConfig,
    seed: int,
    phases: Sequence[tuple[int, float, *tuple[float, ...]]],
    draw_batch: Callable[..., tuple[np.ndarray, np.ndarray]],
) -> models.Decoder:
    """Trains a new model to imitate demonstrations.

    Args:
        phases: Each has its steps, its learning rate, and then the arguments of `draw_batch`.
        draw_batch: Returns tokens, and the mask of those to learn.
    """
    graph, params = nnx.split(models.Decoder(config, nnx.Rngs(seed)))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())

    def loss_of(params: Any, tokens: jax.Array, mask: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(where=mask[:, 1:])

    @jax.jit
    def update(params: Any, state: Any, rate: float, *batch: jax.Array) -> tuple[Any, ...]:
        loss, gradients = jax.value_and_grad(loss_of)(params, *batch)
        directions, state = optimizer.update(gradients, state)
        return optax.tree.add_scale(params, -rate, directions), state, loss

    state = optimizer.init(params)
    for steps, rate, *shares in phases:
        for _ in (bar := trange(steps)):
            params, state, loss = update(params, state, rate, *draw_batch(*shares))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return nnx.merge(graph, params)


def save_tokenizer(
    folder: Path, vocabulary: dict[str, int], eos: str, special: Sequence[str] = (), words: Sequence[str] = ()
) -> None:
    """Writes a tokenizer that reads one character at a time, but for `eos`, `special` and `words`."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("", behavior="isolated")
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([eos, *special])
    tokenizer.add_tokens(list(words))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "pad_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": vocabulary[eos]}) + "\n")
