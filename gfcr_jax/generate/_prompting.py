"""Guidance in the prompt: worked examples, and hints."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gfcr_jax.core import (
    Context,
    Group,
    Host,
    Metrics,
    Needs,
    Pool,
    Strength,
    Transform,
    chooser,
    help_in_prompt,
    recorded,
)
from gfcr_jax.data import as_prompt
from gfcr_jax.errors import UserError, require, require_column


@recorded
def few_shot(examples: Sequence[Mapping[str, Any]], *, strength: Strength = "adaptive") -> Transform:
    """Puts worked examples before a group's prompt: as earlier turns of a chat, or else as text.

    Paper: This library's own design.

    Args:
        examples: Each has a `prompt` and a `completion`, as text or as messages.
        strength: The chance that a group is helped: a number, a JAX function of its prompt's success rate,
            or "adaptive", which is 0.8 x (1 - that rate). The rate of a prompt not seen yet is 0.5.

    A scripted run only counts the examples in a prompt. The verifier's row keeps the plain one:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> examples = [{"prompt": "2 + 2?", "completion": "4"}, {"prompt": "3 + 3?", "completion": "6"}]
    >>> run = ScriptedRun(gfcr.generate.few_shot(examples, strength=1.0), outcomes=[[1]])
    >>> batch, _ = run.step()
    >>> (rollout,) = run.host.rollouts(batch, batch.fresh)
    >>> rollout.prompt, rollout.row["prompt"]
    ('2 examples, p0', 'p0')
    """
    require(
        isinstance(examples, Sequence)
        and examples
        and all(
            isinstance(each, Mapping) and each.get("prompt") and each.get("completion") for each in examples
        ),
        "generate.few_shot takes a list of dicts, each with a `prompt` and a `completion`.",
    )
    try:
        shots = [(as_prompt(each["prompt"]), _as_messages(each["completion"])) for each in examples]
    except UserError as error:
        raise UserError(f"generate.few_shot: {error}") from None
    return _guidance(
        "few_shot", strength, lambda host, group: host.data.format.with_examples(group.prompt, shots)
    )


@recorded
def hint(
    source: str | Callable[[dict[str, Any]], str | None], *, strength: Strength = "adaptive"
) -> Transform:
    """Adds a hint to the end of a group's prompt. The verifier never sees it.

    Paper: This library's own design.

    Args:
        source: The data column with the hints, or a function from a row to its hint. A row may have none.
        strength: As for `few_shot`.

    Here only a prompt whose latest group was all wrong gets the hint:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> hint = gfcr.generate.hint(lambda row: f"Try {row['answer']}.", strength=lambda rate: rate == 0)
    >>> run = ScriptedRun(hint, outcomes=[[1], [0]])
    >>> _, (batch, _) = run.step(), run.step()
    >>> sorted(rollout.prompt for rollout in run.host.rollouts(batch, batch.fresh))
    ['p0', 'p1 Try 1.']
    """
    require(
        isinstance(source, str) or callable(source),
        f"generate.hint takes a column's name, or a function from a row to its hint, not {source!r}.",
    )

    def hinted(host: Host, group: Group) -> Any:
        if isinstance(source, str):
            require_column("generate.hint", source, host.data.column_names)
        text = group.row[source] if isinstance(source, str) else source(group.row)
        return None if text in (None, "") else host.data.format.with_text(group.prompt, str(text))

    return _guidance("hint", strength, hinted)


def _as_messages(completion: Any) -> Any:
    return [{"role": "assistant", "content": completion}] if isinstance(completion, str) else list(completion)


def _guidance(name: str, strength: Strength, rewrite: Callable[[Host, Group], Any]) -> Transform:
    choose = chooser(f"generate.{name}", strength)

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        rows = pool.admitted & choose(pool, context)
        pool, _, metrics = help_in_prompt(
            lambda groups: [rewrite(context.host, group) for group in groups], pool, rows, context
        )
        return state, pool, metrics

    def check(host: Host) -> None:
        (row,) = host.data.rows([0])
        if prompt := rewrite(host, Group(row=row, prompt=row["prompt"])):
            host.data.format.encode(prompt)

    return Transform(
        name=name, phase="prepare", needs=lambda spec: Needs(own_prompts=True), apply=apply, check=check
    )
