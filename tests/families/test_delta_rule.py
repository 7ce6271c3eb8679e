"""The chunked delta rule against its definition, a token at a time in NumPy."""

import jax
import numpy as np
import pytest

from gfcr_jax.models import DeltaInputs, packed_delta_rule

HEADS, REPEATS, KEY, VALUE, WIDTH = 2, 2, 4, 3, 4


def by_definition(inputs, line):
    """The outputs of the tokens at the places `line`, which are one sequence."""
    channels = np.pad(inputs.channels[line], [(WIDTH - 1, 0), (0, 0), (0, 0)])
    matrices, outputs = np.zeros((HEADS, REPEATS, KEY, VALUE)), np.zeros((len(line), HEADS, REPEATS, VALUE))
    for step, place in enumerate(line):
        mixed = (channels[step : step + WIDTH] * inputs.taps).sum(axis=0)
        mixed /= 1 + np.exp(-mixed)
        for head, repeat in np.ndindex(HEADS, REPEATS):
            q, k = (x / np.sqrt(x @ x + 1e-6) for x in mixed[head, : 2 * KEY].reshape(2, KEY))
            v = mixed[head, 2 * KEY :].reshape(REPEATS, VALUE)[repeat]
            state = matrices[head, repeat] * np.exp(inputs.log_decay[place, head, repeat])
            state += inputs.strength[place, head, repeat] * np.outer(k, v - state.T @ k)
            matrices[head, repeat], outputs[step, head, repeat] = state, state.T @ q / np.sqrt(KEY)
    return outputs


@pytest.mark.parametrize(
    "groups",
    [
        [(70, [1, 130, 2, 3]), (0, [5, 1]), (2, [1, 85])],
        [(64, [64, 64]), (0, [64]), (1, [1, 41])],  # borders on the chunks' own
        [(3, [60, 1, 1]), (126, [1, 1, 70]), (1, [34])],
    ],
)
def test_packed_rollouts_go_on_from_their_prompts_state(groups):
    group, branch, lines = [], [], []
    for index, (stem, lengths) in enumerate(groups):
        shared = list(range(len(group), len(group) + stem))
        branch += [-1] * stem
        for member, length in enumerate(lengths):
            lines.append([*shared, *range(len(branch), len(branch) + length)])
            branch += [member] * length
        group += [index] * (len(branch) - len(group))
    rng, gates = np.random.default_rng(0), (len(group), HEADS, REPEATS)
    inputs = DeltaInputs(
        channels=rng.normal(size=(len(group), HEADS, 2 * KEY + REPEATS * VALUE)),
        log_decay=-rng.uniform(size=gates) * [0.02, 30],  # one remembers, and one would overflow
        strength=rng.uniform(size=gates) * [0.2, 1],
        taps=rng.normal(size=(WIDTH, HEADS, 2 * KEY + REPEATS * VALUE)),
        key_size=KEY,
    )
    found = np.asarray(jax.jit(packed_delta_rule)(inputs, np.array(group), np.array(branch)))
    for line in lines:
        np.testing.assert_allclose(found[line], by_definition(inputs, line), atol=2e-4)
