"""A tiny chat model, trained in seconds, that can read hints, examples and follow-up questions.

A prompt is one letter three times and two digits, such as `ccc17`. With no help, the model answers `xxx`
prompts with their last digit, `yyy` prompts with it about half the time, and the others with a random digit.
It repeats a hint or an example's answer. Asked `?`, it says whether its answer was the last digit; told `r`,
it gives that digit. Asked `!`, it writes a prompt.
"""

import json

import jax
import numpy as np
import optax
import tokenizers
from flax import nnx

from gfcr_jax import models

DIGITS, FAMILIES, SYMBOLS = "0123456789", "abcd", "PQRS"
_TOKENS = ["<eos>", *DIGITS, *FAMILIES, *SYMBOLS, *"xyYN?r!>\n"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ '<eos>' if m.role == 'assistant' else '>' }}{% endfor %}"
)
_ASCII_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}<|turn|>assistant:"
)
_WIDTH = 20


def _conversation(rng):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    def prompt(letters=FAMILIES + "xy"):
        return pick(letters) * 3 + pick(DIGITS) + pick(DIGITS)

    asked, given = prompt(), pick(DIGITS + SYMBOLS)
    knows = rng.random() < {"x": 1, "y": 0.5}.get(asked[0], 0)
    guess = asked[-1] if knows else pick(DIGITS)
    tried = asked[-1] if rng.random() < 0.5 else pick(DIGITS)
    return pick(
        [
            (f"{asked}>", guess),
            (f"{asked}>", guess),
            (f"{asked}\n\n{given}>", given),
            (f"{prompt()}>{given}\0{asked}>", given),
            (f"{asked}>{tried}\0?>", "Y" if tried == asked[-1] else "N"),
            (f"{asked}>{tried}\0?>", "Y" if tried == asked[-1] else "N"),
            (f"{asked}>{tried}\0r>", asked[-1]),
            ("!>", prompt("axy")),
        ]
    )


def build(folder):
    """Writes the model and its tokenizer as a Hugging Face folder."""
    ids = {token: index for index, token in enumerate(_TOKENS)}
    sizes = {"hidden_size": 48, "mlp_size": 96, "num_layers": 2, "num_heads": 4, "num_kv_heads": 4}
    config = models.DecoderConfig(
        vocab_size=len(ids), head_size=12, max_positions=64, rope_theta=100.0, **sizes
    )
    graph, params = nnx.split(models.Decoder(config, nnx.Rngs(0)))
    steps, rng = 900, np.random.default_rng(0)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(5e-3, steps))
    )

    @jax.jit
    def update(params, state, tokens, mask):
        def loss(params):
            logits = nnx.merge(graph, params)(tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(
                where=mask[:, 1:]
            )

        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        tokens, mask = np.zeros((64, _WIDTH), np.int32), np.zeros((64, _WIDTH), bool)
        for row in range(64):
            before, reply = _conversation(rng)
            tokens[row, : len(before + reply)] = [ids.get(character, 0) for character in before + reply]
            mask[row, len(before) : len(before + reply) + 1] = True
        params, state = update(params, state, tokens, mask)
    models.save(nnx.merge(graph, params), folder)

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("", behavior="isolated")
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<eos>",
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_ascii_tokenizer(folder):
    """A character's id is its ASCII code. 0 ends a turn."""
    special = ["<|end|>", "<|turn|>"]
    vocabulary = {token: index for index, token in enumerate([*special, *map(chr, range(2, 128))])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(special)
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": special[0],
        "chat_template": _ASCII_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
