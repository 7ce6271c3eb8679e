"""Rebuilds the tool task's base model: `python -m gfcr_jax.quickstart.tools OUT [--seed N]`.

It first learns to call the calculator and to copy its result, and then to do so only now and then: mostly it
answers unaided, and it often ignores a result. The unaided answers that it sees are true, so it learns as
much multiplication as it can. Reinforcement learning has to teach it to rely on the tool.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from gfcr_jax import data, environments, models
from gfcr_jax.quickstart.pretraining import parse_arguments, pretrain, save_tokenizer
from gfcr_jax.quickstart.tools._task import draw_factors, problems

_END = "<|end|>"
_SPECIAL = ["<|tools|>", "<|user|>", "<|assistant|>", "<|tool|>"]
# A call's fixed parts are single tokens, which keeps episodes short.
_CALL = ["<tool_call>", '{"name": "', "calculator", '", "arguments": {"expression": "', '"}}', "</tool_call>"]
_VOCABULARY = {
    token: index for index, token in enumerate([_END, *_SPECIAL, *_CALL, "\n", *map(chr, range(32, 127))])
}
_TEMPLATE = (
    "{% if tools %}<|tools|>{{ tools | map(attribute='function.name') | join(' ') }}<|end|>{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}<|tool|>{% elif message.role == 'assistant' %}<|assistant|>"
    "{% else %}<|user|>{% endif %}{{ message.content }}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_WIDTH = 44
_SHARE_WITH_TOOLS = 0.8
# Steps, learning rate, share of calls where there is a tool, and share of results that are ignored.
_PHASES = ((500, 3e-3, 0.8, 0.0), (300, 5e-4, 0.15, 0.4))


class _Demonstrations:
    """Episodes as a run would see them, on products that the task does not ask for."""

    def __init__(self, tokenizer: data.Tokenizer, seed: int):
        self._rng = np.random.default_rng([seed, 1])
        self._tokenizer = tokenizer
        schemas = environments.tools([environments.calculator]).schemas
        self._with_tools = data.PromptFormat(tokenizer, tools=schemas)
        self._without_tools = data.PromptFormat(tokenizer)
        self._reserved = {int(row["answer"]) for row in problems("train") + problems("eval")}

    def turns(self, call_share: float, ignored_share: float) -> list[list[int]]:
        """The ids of the prompt, and then of the model's and the tool's alternating turns."""
        prompt, product = self._problem()
        format = self._with_tools if self._rng.random() < _SHARE_WITH_TOOLS else self._without_tools
        turns = [format.encode(prompt)]
        if format.tools and self._rng.random() < call_share:
            call = json.dumps({"name": "calculator", "arguments": {"expression": prompt}})
            turns.append(self._tokenizer.encode(f"<tool_call>{call}</tool_call>{_END}"))
            turns.append(format.next_turn(prompt, [{"role": "tool", "content": product}], _VOCABULARY[_END]))
            product = self._problem()[1] if self._rng.random() < ignored_share else product
        return [*turns, self._tokenizer.encode(product + _END)]

    def _problem(self) -> tuple[str, str]:
        while True:
            a, b = draw_factors(self._rng)
            if a * b not in self._reserved:
                return f"{a}*{b}", str(a * b)


def _save_tokenizer(folder: Path) -> None:
    save_tokenizer(folder, _VOCABULARY, _END, _SPECIAL, _CALL)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


if __name__ == "__main__":
    args = parse_arguments("gfcr_jax.quickstart.tools", __doc__)
    with tempfile.TemporaryDirectory() as scratch:
        _save_tokenizer(Path(scratch))
        draw = _Demonstrations(data.load_tokenizer(scratch), args.seed).turns
    model = pretrain(draw, _PHASES, vocab_size=len(_VOCABULARY), mlp_size=128, width=_WIDTH, seed=args.seed)
    models.save(model, args.out)
    _save_tokenizer(args.out)
