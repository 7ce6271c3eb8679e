"""The few sizes of microbatch that a step compiles."""

from gfcr_jax.core import Spec

_RATIO = 4  # from one size to the next
_WORTH_COMPILING = 1.5  # a size between two others must be so many times smaller than the larger
_COSTLY_PASS = 2**35  # in weights x tokens
_LEAST = 128


def microbatch_sizes(
    spec: Spec, *, weights: int, shards: int, best: int, fitting: int, at_most: int
) -> tuple[int, list[int]]:
    """The usual size, and all sizes in rising order. The largest holds any rollout with its prompt.

    Args:
        best: The size above which the device gains nothing.
        fitting: The largest usual size that its memory allows.
        at_most: No size passes this unless a rollout needs it.
    """
    # The last pass is half empty on average. A large model gets a smaller size for it, and a small model,
    # for which that is not worth compiling, gets only the smaller size.
    is_costly = weights * best >= _COSTLY_PASS
    most = min(best if is_costly else best // _RATIO, _rounded_down(fitting))
    longest = spec.max_prompt_tokens + spec.max_new_tokens - 1
    if spec.max_prompt_tokens > most:
        # A prompt is computed in each microbatch that holds any of its rollouts, so leave room for more.
        more = min((spec.members - 1) * spec.max_new_tokens, spec.max_prompt_tokens // 2)
        longest = max(longest, min(longest + more, at_most))
    # A shard's part of the batch if every rollout reached the limit, which is rare.
    part = spec.batch_groups * (spec.max_prompt_tokens + spec.members * spec.max_new_tokens) // shards
    usual = min(most, round_up(max(power_of_two(part) if is_costly else part, longest)))

    sizes = [round_up(usual // _RATIO), usual] if is_costly and usual >= _RATIO * _LEAST else [usual]
    while sizes[-1] * _RATIO * _WORTH_COMPILING <= longest:
        sizes.append(sizes[-1] * _RATIO)
    if longest > sizes[-1]:
        sizes.append(round_up(longest))
    return usual, sizes


def round_up(value: int, multiple: int = 16) -> int:
    return -(-value // multiple) * multiple


def power_of_two(limit: int) -> int:
    """The largest up to `limit`, but at least 16."""
    return 1 << (max(limit, 16).bit_length() - 1)


def _rounded_down(tokens: int) -> int:
    """To four binary digits, so that the kernels' tiles divide it."""
    step = max(power_of_two(tokens) // 8, _LEAST)
    return max(tokens // step, 1) * step
