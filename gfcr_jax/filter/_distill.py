"""On-policy distillation: a teacher grades each token that the policy sampled."""

import logging
import math
import os
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Host, Mean, Metrics, Needs, Origin, Pool, Transform, recorded
from gfcr_jax.errors import require

_log = logging.getLogger("gfcr_jax")
_SELF = "self"
_TEMPLATE = "Here is a correct solution:\n{solution}\n\nNow answer in your own words."


@recorded
def distill(
    teacher: Any, *, weight: float = 1.0, column: str | None = None, template: str = _TEMPLATE
) -> Transform:
    """Adds to each token's advantage how much likelier the teacher finds it.

        advantage += weight x (the teacher's log-prob - the policy's)

    Its mean is minus the reverse KL, which `distill/kl` logs for each token. Evaluation logs the same for
    samples from held-out prompts. The teacher reads the policy's tokens, at the policy's temperature. Tokens
    that an earlier policy sampled are scored again under the current one.

    Paper: "On-Policy Distillation of Language Models: Learning from Self-Generated Mistakes",
    https://arxiv.org/abs/2306.13649

    Args:
        teacher: A Hugging Face name or folder, a run's workdir or a `Decoder`, with the policy's vocabulary.
            "self" is the current policy, which must be shown a solution.
        weight: Beside the chain's other advantages.
        column: Has a solution that only the teacher sees. A row that has none gets no advantage. For "self"
            it is by default `completion`, or the last reply in `messages`.
        template: What is added to the user's message. In plain text, the prompt and its solution come first.

    The policy's log-probs are -0.1, and the scripted teacher's are -0.5:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.filter.distill("a/teacher"), outcomes=[[1, 0]]).step()
    >>> by_prompt(batch, batch.advantage)
    {0: [-0.4, -0.4]}
    """
    require(
        teacher is not None and teacher != "",
        "Set config.teacher (--config.teacher=...) to a model's name or folder, a run's workdir, or 'self'.",
    )
    require(0 <= weight < math.inf, f"filter.distill: weight must be 0 or more, not {weight}.")
    require("{solution}" in template, "filter.distill: template must hold {solution}.")
    is_self = isinstance(teacher, str) and teacher == _SELF
    sees_solution = is_self or column is not None

    def teachers_prompt(host: Host, row: dict[str, Any], prompt: Any) -> Any:
        solution, form = host.text.solution(row, column), host.data.format
        if solution is None:
            return None
        if form.is_chat(prompt):
            return form.with_text(prompt, template.replace("{solution}", solution.messages[-1]["content"]))
        example = prompt, solution.messages[-1:]
        return form.with_examples(prompt, [example], separator=host.tokenizer.encodable("\n\n"))

    def lead(pool: Pool, members: jax.Array, context: Context) -> tuple[jax.Array, Pool, Metrics]:
        """[R, G, T] The teacher's log-probs less the policy's, on the trained tokens of `members[R, G]`."""
        shown, metrics = pool, dict[str, Any]()
        if sees_solution:
            shown, has_one, too_long = context.host.rewrite_prompts(
                lambda groups: [teachers_prompt(context.host, each.row, each.prompt) for each in groups],
                *(pool, members.any(axis=1)),
            )
            members, metrics["overlong"] = members & has_one[:, None], too_long.sum()
        tokens = members[..., None] & pool.written
        theirs, _ = (context if is_self else context.models["teacher"]).score(shown, members)
        is_current = (pool.origin == Origin.SAMPLED) & (pool.version == context.version)
        outdated = (tokens & ~is_current).any(axis=-1)
        ours = jnp.where(is_current, pool.behaviour_logprobs, context.score(pool, outdated)[0])
        prompt_lengths = shown.prompts(context.prompts).lengths(jnp.arange(len(members)))
        metrics |= {
            "kl": Mean.of(ours - theirs, where=tokens),
            "teacher_tokens": pool.length.sum(where=members),
            "teacher_prompt_tokens": prompt_lengths.sum(where=members.any(axis=1)),
            "rescored_tokens": pool.length.sum(where=outdated),
        }
        return jnp.where(tokens, theirs - ours, 0), pool.replace(failed=shown.failed), metrics

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        advantage, pool, metrics = lead(
            pool, pool.finished[:, None] & pool.valid & (pool.weight != 0), context
        )
        return state, pool.add_advantage(weight * advantage), metrics

    def measure(pool: Pool, context: Context) -> tuple[Pool, Metrics]:
        pool = context.decode(pool)
        _, pool, metrics = lead(pool, pool.length > 0, context)
        return pool, {"kl": metrics["kl"]}

    def check(host: Host) -> None:
        require(
            not hasattr(host.models.get("teacher"), "encode"),
            f"The teacher {teacher} is a reward model, which has no log-probs. Give it as config.reward.",
        )
        if not sees_solution:
            return
        prompts = (teachers_prompt(host, row, row["prompt"]) for row in host.all_rows())
        lengths = [len(host.data.format.encode(prompt)) for prompt in prompts if prompt is not None]
        require(
            lengths,
            f"The teacher is to be shown solutions, but no row has one in {column or 'completion'!r}. "
            f"The columns are {', '.join(host.data.column_names)}. Name one in data.solution_column.",
        )
        if over := sum(length > (host.max_prompt_tokens or math.inf) for length in lengths):
            problem = (
                f"With its solution, the teacher's prompt is over sampling.max_prompt_tokens in {over:,} of "
                f"{len(lengths):,} rows; the longest has {max(lengths):,} tokens."
            )
            require(2 * over < len(lengths), f"{problem} Raise it.")
            _log.warning("%s Those rows get no advantage from the teacher.", problem)

    source = os.fspath(teacher) if isinstance(teacher, os.PathLike) else teacher
    return Transform(
        name="distill",
        phase="advantage",
        apply=apply,
        needs=lambda spec: Needs(own_prompts=sees_solution),
        check=check,
        models=None if is_self else {"teacher": source},
        measure=measure,
    )
