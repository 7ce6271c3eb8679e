"""What the test bed's tasks share. Prompts and responses are lists of words, each of one token."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import gfcr_jax as gfcr

EOS, START, END = "<eos>", "=", "."
TRAINING_PROMPTS, HELD_OUT_PROMPTS = 5120, 512
STEPS = 20_000  # so that the cap ends a run first
Words = list[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    words: Sequence[str]
    draw_problem: Callable[[np.random.Generator], tuple[Words, str, int]]
    """A prompt, its answer, and the length of its shortest solution."""
    is_correct: Callable[[Words, Words, str], bool]
    """Of a prompt, a response and the answer."""
    draw_demonstration: Callable[[np.random.Generator], tuple[Words, Words]]
    """A prompt and a response for the base model to imitate."""
    pretraining: Sequence[tuple[int, float]]
    """The steps and the learning rate of each phase."""
    demonstration_tokens: int
    max_prompt_tokens: int
    max_new_tokens: int

    @property
    def model(self) -> Path:
        return Path(__file__).parent / "models" / self.name

    def rows(self) -> tuple[list[dict], list[dict]]:
        """The training rows and the held-out ones. No prompt occurs twice."""
        rng, rows = np.random.default_rng(0), {}
        while len(rows) < TRAINING_PROMPTS + HELD_OUT_PROMPTS:
            prompt, answer, length = self.draw_problem(rng)
            text = text_of(prompt) + START
            rows[text] = {
                "prompt": text,
                "answer": answer,
                "category": f"up to {2 ** length.bit_length() - 1}",
            }
        # Later draws are longer, since the short prompts run out.
        shuffled = list(rng.permutation(list(rows.values())))
        return shuffled[:TRAINING_PROMPTS], shuffled[TRAINING_PROMPTS:]

    def config(self):
        def reward(prompts, completions, answer, **columns):
            return [
                float(text.endswith(END) and self.is_correct(prompt[:-1].split(), text[:-1].split(), gold))
                for prompt, text, gold in zip(prompts, completions, answer, strict=True)
            ]

        config = gfcr.default_config()
        config.model = str(self.model)
        config.data.train, config.data.eval = self.rows()
        config.reward = reward
        config.reasoning.end, config.reasoning.separator = END, " "
        config.tree.interval = 3
        config.steps = STEPS
        config.sampling.max_prompt_tokens = self.max_prompt_tokens
        config.sampling.max_new_tokens = self.max_new_tokens
        config.optimizer.learning_rate = 3e-4
        config.checkpoint.every = 0
        return config


def text_of(words: Words) -> str:
    return "".join(f"{word} " for word in words)
