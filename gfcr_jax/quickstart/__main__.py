"""Rebuilds the quickstart's base model: `python -m gfcr_jax.quickstart OUT [--seed N]`.

It first learns worked answers, some of which hesitate, and then to guess at once four times in five.
Reinforcement learning thus has three things to teach: to work the sum out, what the letters are worth, and
when to stop.
"""

import functools

import numpy as np

from gfcr_jax import models
from gfcr_jax.quickstart._task import ANSWER, DIGITS, LETTERS, MAX_SYMBOLS, THINK, as_prompt, draw_symbols
from gfcr_jax.quickstart.pretraining import parse_arguments, pretrain, save_tokenizer

_EOS = "<eos>"
_HESITATION, _HESITATION_SHARE = "wait", 0.4
_TOKENS = dict.fromkeys([_EOS, *DIGITS, *LETTERS, *".=", ANSWER, THINK, *_HESITATION])
_VOCABULARY = {token: index for index, token in enumerate(_TOKENS)}
_WIDTH = 2 * MAX_SYMBOLS + len(_HESITATION) + 5
# Steps, learning rate and share of guesses. One mixed phase is unstable.
_PHASES = ((600, 3e-3, 0.0), (200, 1e-3, 0.8))


def _demonstration(rng: np.random.Generator, guess_share: float) -> list[list[int]]:
    """The ids of a prompt and of its response. A letter is read as a random digit."""
    symbols = draw_symbols(rng)
    sums = np.cumsum([rng.integers(10) if s in LETTERS else int(s) for s in symbols]) % 10
    hesitation = _HESITATION if rng.random() < _HESITATION_SHARE else ""
    working = "" if rng.random() < guess_share else THINK + "".join(map(str, sums)) + hesitation
    turns = as_prompt(symbols), [*working, ANSWER, str(sums[-1]), _EOS]
    return [[_VOCABULARY[token] for token in turn] for turn in turns]


if __name__ == "__main__":
    args = parse_arguments("gfcr_jax.quickstart", __doc__)
    draw = functools.partial(_demonstration, np.random.default_rng([args.seed, 1]))
    model = pretrain(draw, _PHASES, vocab_size=len(_VOCABULARY), mlp_size=192, width=_WIDTH, seed=args.seed)
    models.save(model, args.out)
    save_tokenizer(args.out, _VOCABULARY, _EOS)
