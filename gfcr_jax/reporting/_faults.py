"""One check for each fault. Each gets a window of the latest steps, and earlier windows, oldest first.

docs/runs.md gives the thresholds. They are rules of thumb, set so that healthy runs stay clear of them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gfcr_jax.reporting._window import Window

_SPENT = ("tokens/trained", "tokens/no_gradient", "tokens/dropped")


class Fault(NamedTuple):
    stage: str
    evidence: str
    advice: str
    config: str


def _measure(now: Window, earlier: Sequence[Window]) -> str:
    """The metric of quality: accuracy, or the reward if nothing has ever reached `correct_at`."""
    correct = (each.total("accuracy") or each.held_out.get("eval/accuracy") for each in (*earlier, now))
    return "accuracy" if any(correct) else "reward"


def zero_reward(now: Window, earlier: Sequence[Window]) -> Fault | None:
    accuracy, informative = now.mean("accuracy"), now.share("groups/informative", "groups/closed")
    if not (accuracy < 0.01 and informative < 0.05):
        return None
    return Fault(
        "Filter",
        f"{accuracy:.1%} of answers are correct, the mean reward is {now.mean('reward'):.2f}, and "
        f"{informative:.0%} of groups give a gradient.",
        "Check with `gfcr score` that a right answer's reward reaches `correct_at`. If it does, use easier "
        "prompts, or sample more where all fail with `control.grow_groups`.",
        'config.pipeline = "reinforce_ada"',
    )


def saturation(now: Window, earlier: Sequence[Window]) -> Fault | None:
    """The prompts have been solved for four fifths of the run. Solving them late is just convergence."""

    def is_solved(window: Window) -> bool:
        return window.mean("accuracy") >= 0.95 and window.share("groups/informative", "groups/closed") < 0.2

    solved = list(itertools.takewhile(is_solved, reversed([*earlier, now])))
    since = solved[-1] if solved else None
    if since is None or not earlier or (since is not earlier[0] and now.step < 5 * since.step):
        return None
    return Fault(
        "Control",
        f"{now.mean('accuracy'):.0%} of answers are correct, and 95% or more since step {since.step}.",
        "These prompts have nothing left to teach. `gfcr profile` shows how hard others are.",
        'config.data.train = "harder_prompts.jsonl"',
    )


def suspected_reward_hacking(now: Window, earlier: Sequence[Window]) -> Fault | None:
    """The reward rose, and held-out quality did not.

    The rise must be at least 0.25, or a quarter of the reward if that is more. Sampled answers that only
    catch up with greedy ones do not count.
    """
    measure = _measure(now, earlier)
    held_out = now.held_out.get(f"eval/{measure}", math.nan)
    for then in earlier:
        before, after = then.mean("reward"), now.mean("reward")
        rise, was = 0.25 * max(abs(before), abs(after), 1), then.held_out.get(f"eval/{measure}", math.nan)
        # A rise is not suspect if sampled answers are only catching up with greedy ones.
        improved = now.mean(measure) - then.mean(measure)
        overtook = now.mean(measure) - max(then.mean(measure), held_out + 0.1)
        is_explained = improved >= 0.05 and overtook < (0.25 if measure == "accuracy" else rise)
        if after - before >= rise and held_out < was + 0.02 and not is_explained:
            return Fault(
                "Filter",
                f"Since step {then.step} the reward went from {before:.2f} to {after:.2f}, but held-out "
                f"{measure} went from {was:.2f} to {held_out:.2f}.",
                "Read the best-rewarded rollouts: a reward may pay for something else, or the model may be "
                "memorising its prompts. Drop or fix such a reward, or raise the KL weight.",
                "config.learner.kl_weight += 0.02",
            )
    return None


def length_inflation(now: Window, earlier: Sequence[Window]) -> Fault | None:
    """Prefers held-out lengths, because a selector that picks harder prompts also lengthens answers."""
    evaluated, measure = bool(earlier and earlier[0].held_out), _measure(now, earlier)

    def figures(window: Window) -> list[float]:
        if evaluated:
            return [window.held_out.get(f"eval/{name}", math.nan) for name in ("mean_length", measure)]
        return [window.mean("completions/mean_length"), window.mean(measure)]

    length, quality = figures(now)
    for then in earlier:
        length_then, quality_then = figures(then)
        if length >= 1.5 * length_then and quality < quality_then + 0.03:
            return Fault(
                "Filter",
                f"Since step {then.step}, {'held-out' if evaluated else 'sampled'} answers grew from "
                f"{length_then:.0f} to {length:.0f} tokens, while {measure} went from {quality_then:.2f} to "
                f"{quality:.2f}.",
                "See that no reward pays for length, or add `filter.keep_concise` to the chain.",
                'config.pipeline = "gfpo"',
            )
    return None


def truncation(now: Window, earlier: Sequence[Window]) -> Fault | None:
    share = now.mean("completions/clipped_ratio")
    if not share >= 0.25:
        return None
    longest = max((int(n.rpartition("/")[2]) for n in now.names() if "/length_up_to/" in n), default=256)
    return Fault(
        "Generate",
        f"{share:.0%} of rollouts use up their token budget before they end.",
        "Unless a transform is meant to do that, give them more room.",
        f"config.sampling.max_new_tokens = {2 * longest}",
    )


def noisy_verifier(now: Window, earlier: Sequence[Window]) -> Fault | None:
    differing, repeated = now.total("rollouts/repeated/scored_differently"), now.total("rollouts/repeated")
    if differing >= max(5, 0.02 * repeated):
        return Fault(
            "Filter",
            f"{differing:.0f} of {repeated:.0f} word-for-word repeats of a sibling got another score.",
            "Make the first reward deterministic. Until then, larger groups average the noise out.",
            f"config.batch.group_size = {2 * round(now.group_size)}",
        )
    # Crashes and timeouts are not counted, because a wrong program causes them too.
    failed, rollouts = now.total("rewards/unscored"), now.total("rollouts/generated")
    if failed >= max(5, 0.1 * rollouts):
        return Fault(
            "Filter",
            f"No reward gave a score to {failed:.0f} of {rollouts:.0f} rollouts.",
            "Log more of them, and give rollouts like them to `gfcr score`, which says why.",
            "config.log.groups = config.batch.groups",
        )
    return None


def entropy_collapse(now: Window, earlier: Sequence[Window]) -> Fault | None:
    """Entropy is logged only for tokens that are trained, so a full collapse shows as repeats alone."""
    accuracy, size = now.mean("accuracy"), now.group_size
    distinct = size - now.total("rollouts/repeated") / now.compared_groups
    entropy, at_first = now.mean("entropy"), earlier[0].mean("entropy") if earlier else math.nan
    signs = []
    if size >= 4 and distinct <= 1.5:
        signs.append(f"a group of {size:.0f} has {distinct:.1f} distinct answers")
    if entropy < 0.05 * at_first:
        signs.append(f"entropy went from {at_first:.3f} to {entropy:.3f}")
    if not (signs and accuracy < 0.5 and _measure(now, earlier) == "accuracy"):
        return None
    return Fault(
        "Generate",
        f"With only {accuracy:.0%} of answers correct, {' and '.join(signs)}.",
        "The model has stopped exploring. Sample hotter, or start again with a lower learning rate.",
        "config.sampling.temperature *= 1.2",
    )


def wasted_compute(now: Window, earlier: Sequence[Window]) -> Fault | None:
    """Few tokens are trained, or few slots are busy. Solved and hopeless prompts have their own checks."""
    trained, accuracy = now.share("tokens/trained", *_SPENT), now.mean("accuracy")
    if trained < 0.05 and 0.01 <= accuracy < 0.8:
        return Fault(
            "Control",
            f"{trained:.1%} of generated tokens are trained on. Of the groups, "
            f"{now.total('groups/all_correct') / now.compared_groups:.0%} are all correct and "
            f"{now.total('groups/all_wrong') / now.compared_groups:.0%} all wrong.",
            "Skip the prompts that keep teaching nothing, with `control.greso` or `control.vade`.",
            'config.pipeline = "greso"',
        )
    if (occupancy := now.mean("decode/occupancy")) < 0.1:
        return Fault(
            "Generate",
            f"{occupancy:.0%} of the decoder's slots are busy; the rest wait for the longest answers.",
            "Let those carry over with `generate.april`, or lower sampling.slots.",
            'config.pipeline = "april"',
        )
    return None


def stale_replay(now: Window, earlier: Sequence[Window]) -> Fault | None:
    gap = now.mean("stale/logp_difference")
    share = now.share("stale/tokens", "tokens/trained", "tokens/replayed")
    if not (gap >= 0.5 and share >= 0.1):
        return None
    evidence = (
        f"{share:.0%} of trained tokens come from a policy {now.mean('stale/mean_age'):.0f} steps old, "
        f"and their log-probs have since moved by {gap:.2f} on average."
    )
    if now.total("tokens/replayed") < now.total("stale/tokens") / 2:
        advice = "Lower the learning rate, or train only on the current policy's tokens."
        return Fault("Generate", evidence, advice, 'config.learner.correction = "mask_stale"')
    advice = "Lower the learning rate, or make the store so small that it holds only recent rollouts."
    capacity = round(10 * now.mean("tokens/generated"))
    return Fault("Replay", evidence, advice, f"config.replay.capacity = {capacity}")


def sampler_drift(now: Window, earlier: Sequence[Window]) -> Fault | None:
    gap = now.mean("sampling/sampling_logp_difference/mean")
    if not gap >= 0.05:
        return None
    return Fault(
        "Generate",
        f"With the same weights, the sampler's and the learner's log-probs differ by {gap:.2f} on average.",
        "See that no transform edits tokens or temperatures after decoding. Otherwise suspect rounding.",
        'config.dtype = "float32"',
    )


CHECKS: dict[str, Callable[[Window, Sequence[Window]], Fault | None]] = {
    check.__name__: check
    for check in (
        zero_reward,
        saturation,
        suspected_reward_hacking,
        length_inflation,
        truncation,
        noisy_verifier,
        entropy_collapse,
        wasted_compute,
        stale_replay,
        sampler_drift,
    )
}


def checks_for(now: Window) -> list[str]:
    """The checks that apply. Most judge how a reward is used, and their advice would mislead without one."""
    if not now.imitates:
        return list(CHECKS)
    return [sampler_drift.__name__] if now.total("tokens/generated") else []
