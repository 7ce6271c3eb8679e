"""Outcomes for rows that have no gold answer: a majority vote, or the policy's own verdict."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import Context, Origin, Pool, Rollout
from gfcr_jax.errors import require

FinalAnswer = Callable[[str], Hashable | None]
_TEMPLATE_TOKENS = 32  # what a chat template puts round one message


@dataclasses.dataclass(frozen=True, kw_only=True)
class Labeller:
    """What `filter.reward` takes as `without_gold`."""

    label: Callable[[Pool, jax.Array, Context, FinalAnswer | None], tuple[jax.Array, Pool]]
    """Returns `[R, G]` outcomes, NaN for none, of which those of the marked members are used."""
    compares_answers: bool = False


def same_answer(
    final_answer: FinalAnswer, pool: Pool, members: jax.Array, context: Context
) -> tuple[jax.Array, Pool]:
    """[R, G, G] Whether two of the marked members give the same answer. One with none agrees with nobody."""

    def number_answers(rollouts: list[Rollout]) -> list[int]:
        numbers: dict[Hashable, int] = {None: 0}
        return [
            numbers.setdefault(final_answer(text), len(numbers))
            for text in context.host.completions(rollouts)
        ]

    answer, pool = context.host.for_rollouts(number_answers, jnp.int32(0), pool, members)
    return (answer[..., None] == answer[:, None]) & (answer > 0)[..., None], pool


def majority_vote(*, min_votes: int = 2) -> Labeller:
    """The outcome is 1 for the group's commonest answer, and 0 for any other or none.

    A group is left unscored if that answer is tied, or has fewer than `min_votes`. Members that join a
    group later are held to the answer that it has chosen.

    >>> import gfcr_jax as gfcr
    >>> gfcr.filter.reward("math", without_gold=majority_vote()).phase
    'score'
    """
    require(min_votes >= 1, f"filter.majority_vote: min_votes must be at least 1, not {min_votes}.")

    def label(
        pool: Pool, due: jax.Array, context: Context, final_answer: FinalAnswer | None
    ) -> tuple[jax.Array, Pool]:
        assert final_answer is not None
        voters = due.any(axis=1, keepdims=True) & pool.fresh & pool.valid
        together, pool = same_answer(final_answer, pool, voters, context)
        votes = together.sum(axis=-1)
        most = votes.max(axis=1, keepdims=True)
        decided = ((votes == most).sum(axis=1, keepdims=True) == most) & (most >= min_votes)
        outcome = jnp.where(decided, votes == most, jnp.nan)
        # A rollout is scored once, so a second vote could leave two answers right in one group.
        winners = voters & pool.scored & (pool.outcome == 1)
        agrees = (together & winners[:, None]).any(axis=-1)
        return jnp.where(winners.any(axis=1, keepdims=True), agrees, outcome), pool

    return Labeller(label=label, compares_answers=True)


def self_judge(
    question: str = "Is your answer correct? Reply with Yes or No.",
    verdicts: Mapping[str, float] | None = None,
) -> Labeller:
    """The policy is asked about its own answer in a further turn, and the outcome is its expected verdict.

    Nothing is decoded: the verdicts' probabilities are read from a forward pass each. The outcome lies
    between the verdicts' values, so give `filter.reward` a `correct_at` there too. Nothing stops a policy
    from learning to please itself: watch `eval/accuracy`.

    Args:
        verdicts: Each reply that counts, and its value; by default Yes is 1 and No is 0.

    >>> import gfcr_jax as gfcr
    >>> rubric = self_judge("Grade your answer from 0 to 5.", {str(n): n / 5 for n in range(6)})
    >>> gfcr.filter.reward("math", correct_at=0.5, without_gold=rubric).phase
    'score'
    """
    values = dict(verdicts or {"Yes": 1.0, "No": 0.0})
    require(
        len(values) > 1
        and all(isinstance(text, str) and text and math.isfinite(v) for text, v in values.items()),
        f"filter.self_judge: verdicts must map two or more replies to numbers, and is {values}.",
    )
    question_room = len(question.encode()) + _TEMPLATE_TOKENS
    room = question_room + max(len(text.encode()) for text in values) + 1

    def label(pool: Pool, due: jax.Array, context: Context, _: FinalAnswer | None) -> tuple[jax.Array, Pool]:
        host = context.host

        def ask(rollouts: list[Rollout]) -> list[tuple[int, np.ndarray]]:
            message = [{"role": "user", "content": question}]
            turns = [host.data.format.next_turn(each.prompt, message, each.tokens[-1]) for each in rollouts]
            require(
                max(map(len, turns)) <= question_room,
                "filter.self_judge: this chat template needs more room than so short a question gets. "
                "Lengthen the question.",
            )
            return [(len(turn), np.pad(turn, (0, question_room - len(turn)))) for turn in turns]

        due &= pool.length > 0
        (count, turn), pool = host.for_rollouts(
            ask, (jnp.int32(0), jnp.zeros(question_room, jnp.int32)), pool, due
        )
        asked = _widened(pool, room).extend(due, turn, count, Origin.GUIDANCE)
        replies = [host.tokenizer.encode(text) for text in values]
        lengths = np.array([len(reply) for reply in replies])
        padded = np.stack([np.pad(reply, (0, lengths.max() - len(reply))) for reply in replies])

        def log_probability(reply: tuple[jax.Array, jax.Array]) -> jax.Array:
            replied = asked.extend(due, *reply)
            return context.score(replied, due)[0].sum(axis=-1, where=replied.token_mask & ~asked.token_mask)

        shares = jax.nn.softmax(jax.lax.map(log_probability, (padded, lengths)), axis=0)
        shares = jnp.maximum(jnp.tensordot(_exclusive(replies), shares, 1), 0)
        shares /= shares.sum(axis=0)
        return jnp.where(due, jnp.tensordot(jnp.array(list(values.values())), shares, 1), jnp.nan), pool

    return Labeller(label=label)


def _exclusive(replies: list[list[int]]) -> np.ndarray:
    """Maps the chances of starting with each reply to those of giving it: "10" starts with "1" too."""
    starts = [[longer[: len(reply)] == reply for longer in replies] for reply in replies]
    return np.linalg.pinv(np.array(starts, float)).round(6).astype(np.float32)


def _widened(pool: Pool, room: int) -> Pool:
    """A copy to read log-probs from, with `room` more tokens in every rollout."""
    fields = ("tokens", "behaviour_logprobs", "version", "origin", "advantage")
    return pool.replace(
        **{name: jnp.pad(getattr(pool, name), ((0, 0), (0, 0), (0, room))) for name in fields},
        budget=pool.length + room,
        temperature=jnp.ones_like(pool.temperature),
    )
