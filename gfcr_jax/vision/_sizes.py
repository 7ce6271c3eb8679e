"""The few sizes to which pieces are padded, since the tower is compiled once for each."""

import itertools

import numpy as np

_MAX_SIZES = 3
_CANDIDATES = 33
# Fewer sizes are preferred while they encode at most this many times as many tokens.
_TOLERANCE = 1.1


def choose_sizes(tokens: np.ndarray) -> tuple[int, ...]:
    """Rising sizes that hold pieces of `tokens[pieces]` with little padding.

    >>> choose_sizes(np.array([4, 6, 6, 60, 64, 1000]))
    (6, 64, 1000)
    """
    if not len(tokens):
        return ()
    ordered = np.sort(tokens)
    *smaller, largest = np.unique(np.quantile(ordered, np.linspace(0, 1, _CANDIDATES), method="higher"))

    def padded_tokens(sizes: tuple[int, ...]) -> int:
        return int(np.diff(np.searchsorted(ordered, sizes, side="right"), prepend=0) @ sizes)

    best = [
        min(((*others, largest) for others in itertools.combinations(smaller, count)), key=padded_tokens)
        for count in range(min(_MAX_SIZES, len(smaller) + 1))
    ]
    enough = next(sizes for sizes in best if padded_tokens(sizes) <= _TOLERANCE * padded_tokens(best[-1]))
    return tuple(map(int, enough))
