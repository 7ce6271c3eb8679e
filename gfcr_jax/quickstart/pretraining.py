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

_BATCH = 64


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
    draw_turns: Callable[..., list[list[int]]],
    phases: Sequence[tuple[int, float, *tuple[float, ...]]],
    *,
    vocab_size: int,
    mlp_size: int,
    width: int,
    seed: int,
) -> models.Decoder:
    """Trains a new model to imitate demonstrations.

    Args:
        draw_turns: Returns one demonstration's turns, as token ids. The model learns every second turn.
        phases: Each has its steps, its learning rate, and then the arguments of `draw_turns`.
        vocab_size: Of the model.
        mlp_size: Of the model.
        width: The length to which demonstrations are padded.
        seed: Of the starting weights.
    """
    config = models.DecoderConfig(
        vocab_size=vocab_size,
        hidden_size=64,
        mlp_size=mlp_size,
        num_layers=2,
        num_heads=4,
        num_kv_heads=4,
        head_size=16,
        max_positions=128,
        rope_theta=100.0,
    )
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
            tokens, mask = np.zeros((_BATCH, width), np.int32), np.zeros((_BATCH, width), bool)
            for row in range(_BATCH):
                turns = draw_turns(*shares)
                ids = [token for turn in turns for token in turn]
                tokens[row, : len(ids)] = ids
                mask[row, : len(ids)] = [index % 2 for index, turn in enumerate(turns) for _ in turn]
            params, state, loss = update(params, state, rate, tokens, mask)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return nnx.merge(graph, params)


def save_tokenizer(
    folder: Path, vocabulary: dict[str, int], eos: str, special: Sequence[str] = (), words: Sequence[str] = ()
) -> None:
    """Writes a tokenizer that reads one character at a time, except for `eos`, `special` and `words`."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("", behavior="isolated")
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([eos, *special])
    tokenizer.add_tokens(list(words))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "pad_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": vocabulary[eos]}) + "\n")
