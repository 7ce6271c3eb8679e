"""Where a run's tokens went, and what it skipped or reused."""

from gfcr_jax.reporting._costs import teacher_tokens
from gfcr_jax.reporting._logs import Logs


def token_ledger(run: Logs) -> dict[str, float]:
    """The parts add up to the tokens generated and supervised."""
    supervised = {"Supervised": total} if (total := run.total("tokens/supervised")) else {}
    if supervised and not run.total("tokens/generated"):
        return supervised
    truncated = run.total("tokens/no_gradient/truncated")
    parts = {
        "Trained": run.total("tokens/trained"),
        "Flat, or out of the loss": run.total("tokens/no_gradient") - truncated,
        "Truncated, and no gradient": truncated,
        "Dropped": run.total("tokens/dropped"),
        "Still in flight": run.latest("tokens/in_flight", 0),
    }
    lost = run.total("tokens/generated") - sum(parts.values())
    return supervised | parts | ({"Discarded on resuming": lost} if lost > 0 else {})


def savings(run: Logs) -> dict[str, float]:
    drafts_kept = run.column("decode/drafted_tokens", 0) * run.column("decode/acceptance", 0)
    counts = {
        "Prompts drawn": run.total("prompts/drawn"),
        "Prompts skipped": run.total("prompts/skipped"),
        "Groups trained": run.total("groups/trained"),
        **{f"Groups dropped: {n.split('/', 2)[2]}": run.total(n) for n in run.names_under("groups/dropped/")},
        "Groups given an earlier correct answer": run.total("reuse_correct/groups"),
        "Groups reused": run.total("reuse_groups/groups"),
        "Tokens replayed": run.total("tokens/replayed"),
        "Tokens whose KV was copied": run.total("decode/copied_tokens"),
        "Drafted tokens kept": drafts_kept.sum(),
        "Tokens read by a teacher": sum(map(teacher_tokens, run.metrics)),
    }
    return {name: count for name, count in counts.items() if count}
