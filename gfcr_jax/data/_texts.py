"""Turns a rollout's tokens into the text that rewards, environments and people read."""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Any

from gfcr_jax.data._open_reasoning import ReasoningReader, Turns
from gfcr_jax.data._stop_text import checked_stop, cut_at_stop


class RolloutText:
    """What a transform reaches as `host.text`. A `rollout` is a `gfcr.core.Rollout`.

    Args:
        format: The data's `PromptFormat`.
        tokenizer: The model's.
        stop: The strings at which the model's turn ends: `sampling.stop`.
    """

    def __init__(self, format: Any, tokenizer: Any, stop: Sequence[str] | str | None = None):
        self._format, self.tokenizer, self.stop = format, tokenizer, checked_stop(stop)
        self._pieces: dict[int, str] = {}

    def completions(self, rollouts: Sequence[Any]) -> list[str]:
        """The text of each rollout's last turn.

        Pass a text on unchanged, and the built-in rewards know whether its prompt opened a `<think>`.
        """
        reader = ReasoningReader(self._format, self.tokenizer)
        texts = self.texts([each.last_turn for each in rollouts])
        return [
            reader.marked(text, each.prompt, each.turns) for text, each in zip(texts, rollouts, strict=True)
        ]

    def action(self, message: str, prompt: Any, turns: Turns) -> str:
        """The assistant's message that ends `turns`, read as `completions` would read it."""
        text = cut_at_stop(message, turns[-1][1], self.stop, self.tokenizer)
        return ReasoningReader(self._format, self.tokenizer).marked(text, prompt, turns)

    def texts(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decodes the model's tokens. A text that a stop string ended ends exactly with it."""
        decoded = zip(self.tokenizer.decode(sequences), sequences, strict=True)
        return [cut_at_stop(text, tokens, self.stop, self.tokenizer) for text, tokens in decoded]

    def transcript(self, rollout: Any) -> list[dict[str, Any]]:
        """A rollout's turns as chat messages."""
        turns = [(speaker == "model", tokens) for speaker, tokens in rollout.turns]
        if all(by_model for by_model, _ in turns):
            return [{"role": "assistant", "content": self.texts([rollout.tokens])[0]}]
        messages = self._format.messages(rollout.prompt, turns)
        for message, (_, tokens) in itertools.product(messages, (turn for turn in turns if turn[0])):
            if message["role"] == "assistant":
                message["content"] = cut_at_stop(message["content"], tokens, self.stop, self.tokenizer)
        return messages

    def tokens_before(self, pattern: str, tokens: Sequence[int]) -> int:
        """How many tokens precede the first match of a regular expression in their text."""
        pieces = self.pieces(tokens)
        found = re.search(pattern, "".join(pieces))
        return (
            bisect.bisect(list(itertools.accumulate(map(len, pieces))), found.start())
            if found
            else len(tokens)
        )

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's share of the text, for finding places in it. Half a character reads as U+FFFD."""
        for token in set(tokens) - self._pieces.keys():
            # After itself, because some tokenizers drop the space that starts a text.
            once, twice = self.tokenizer.decode([[token], [token, token]])
            self._pieces[token] = twice[len(once) :]
        return [self._pieces[token] for token in tokens]
