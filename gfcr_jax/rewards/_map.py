"""SpaceR's reward for a map: does a right answer come with the scene's objects in the right cells?"""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

from gfcr_jax.errors import require, require_column
from gfcr_jax.rewards._cells import is_padding, nested_cell
from gfcr_jax.rewards._resolve import as_reward
from gfcr_jax.rewards._reward import (
    CORRECT,
    NO_ANSWER,
    TOO_LONG,
    WRONG,
    Grade,
    Reward,
    Row,
    Submissions,
    UnusableRowError,
    Verdict,
    is_too_long,
)

Point = tuple[float, float]
Objects = dict[str, list[Point]]  # by class, in lower case

_RIGHT_ABOVE = 0.5
# Every point is compared with every gold point of its class, in the training process.
_MAX_MAP_CHARACTERS = 10_000
_COORDINATE = r"""\s*+["']?(-?\d{1,9})(?:\.\d*+)?["']?\s*+"""  # only the whole part, which names the cell
# A map is scanned and never parsed, so no depth of brackets matters, and JSON and Python read alike.
_CLASS_OR_POINT = re.compile(
    r"""(?:"([^"\n]{1,100}+)"|'([^'\n]{1,100}+)'|(\w[\w -]{0,99}+)\**+)\s*+:"""
    rf"|[\[(]{_COORDINATE},{_COORDINATE}[\])]"
)


def map_bonus(reward: Any, column: str = "cognitive_map", *, size: int = 10) -> Reward:
    """Returns a reward for the map in `<map>` tags, to be listed after `reward` and with the same weight.

    Within each class, the nearest point and gold point are paired, then the nearest two of the rest, and so
    on. Only an answer whose `reward` is above 0.5 gets a bonus.

        a pair's worth = max(1 - distance / (size x sqrt(2)), 0)
        a class's score = the worth of its pairs / max(its points, its gold points)
        bonus = the mean of the classes' scores, weighted by their gold points

    With no map the bonus is 0. For a map that scores 0 it is minus `reward`, so that the two add up to 0.

    Paper: "SpaceR: Reinforcing MLLMs in Video Spatial Reasoning", https://arxiv.org/abs/2504.01805

    >>> texts = ['<map>{"bed": [[1, 2]]}</map> #### 4', "#### 4", "<map>a bed</map> #### 4"]
    >>> scene = {"bed": [[1, 2]], "lamp": [[7, 7]]}
    >>> map_bonus("math")(completions=texts, answer=["4"] * 3, cognitive_map=[scene] * 3)
    [0.5, 0.0, -1.0]

    Args:
        reward: The reward for the answer: a built-in's name or a reward function. It is called once more.
        column: Holds a dict from each class to the `[x, y]` of its objects.
        size: The cells along each side of the grid.
    """
    require(isinstance(column, str), f"rewards.map_bonus takes a column's name, not {column!r:.60}.")
    require(
        type(size) is int and size >= 1,
        f"rewards.map_bonus: size must be a whole number of at least 1, not {size!r}.",
    )
    return _MapBonus(as_reward(reward), column, size)


class _MapBonus(Reward):
    only_shapes = True

    def __init__(self, reward: Reward, column: str, size: int) -> None:
        self.__name__ = "map_bonus"
        self.can_vote = reward.can_vote
        self._reward = reward
        self._column = column
        self._size = size

    def is_rule(self) -> bool:
        return self._reward.is_rule()

    def check_setup(self, column_names: Collection[str]) -> None:
        self._reward.check_setup(column_names)
        require_column("rewards.map_bonus", self._column, list(column_names))

    def row_check(self) -> Callable[[Row], object]:
        check_answer = self._reward.row_check() or (lambda row: None)
        return lambda row: (check_answer(row), self._gold(row))

    def with_timeout(self, timeout: float | None) -> Reward:
        return _MapBonus(self._reward.with_timeout(timeout), self._column, self._size)

    def grade(self, batch: Submissions) -> list[Verdict]:
        return list(map(self._bonus, self._reward.grade(batch), batch.rows, batch.completions))

    def _bonus(self, answer: Verdict, row: Row, completion: str) -> Verdict:
        if answer.reward is None:
            return answer
        try:
            gold = self._gold(row)
        except UnusableRowError as error:
            return Verdict(None, Grade.UNSCORABLE, str(error))
        if is_too_long(completion):
            return TOO_LONG
        if answer.reward <= _RIGHT_ABOVE:
            return WRONG
        _, opening, text = completion.rpartition("</map>")[0].rpartition("<map>")
        if not opening:
            return NO_ANSWER
        score = _map_score(_drawn(text), gold, self._size) if len(text) <= _MAX_MAP_CHARACTERS else 0.0
        if score == 0:
            return Verdict(-answer.reward, Grade.BAD_FORMAT, "the map scores 0, which cancels the answer")
        return Verdict(score, Grade.PARTIAL) if score < 1 else CORRECT

    def _gold(self, row: Row) -> Objects:
        cell, column = nested_cell(row, self._column), self._column
        if isinstance(cell, list) and all(map(_is_named_pair, cell)):  # Parquet's type for a dict.
            cell = dict(cell)
        if not isinstance(cell, dict):
            raise UnusableRowError(f'its `{column}` is {cell!r:.60}, not a dict like {{"bed": [[1, 2]]}}')
        objects: Objects = {}
        for name, value in cell.items():
            # A table gives each row the classes of all the others.
            for point in [] if is_padding(value) else value if _is_list_of_lists(value) else [value]:
                if not self._is_on_grid(point):
                    raise UnusableRowError(
                        f"its `{column}` has {name!r:.40} at {point!r:.40}, which is not an [x, y] with both "
                        f"from 0 to the grid's size, {self._size}"
                    )
                objects.setdefault(_class_name(str(name)), []).append((int(point[0]), int(point[1])))
        if not objects:
            raise UnusableRowError(f"its `{column}` has no objects")
        return objects

    def _is_on_grid(self, point: object) -> bool:
        if not isinstance(point, list) or len(point) != 2:
            return False
        return all(type(each) in (int, float) and 0 <= each <= self._size for each in point)


def _is_named_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def _is_list_of_lists(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(inner, list) for inner in value)


def _class_name(name: str) -> str:
    return name.strip().lower()


def _drawn(text: str) -> Objects:
    """Each point belongs to the class that was last named before it."""
    objects: Objects = {}
    points: list[Point] = []
    for *names, x, y in _CLASS_OR_POINT.findall(text):
        if x:
            points.append((int(x), int(y)))
        else:
            points = objects.setdefault(_class_name("".join(names)), [])
    return objects


def _map_score(drawn: Objects, gold: Objects, size: int) -> float:
    total = 0.0
    for name, gold_points in gold.items():
        points = drawn.get(name, [])
        distances = _paired_distances(points, gold_points)
        worth = sum(max(1 - distance / (size * math.sqrt(2)), 0) for distance in distances)
        total += len(gold_points) * worth / max(len(points), len(gold_points))
    return total / sum(map(len, gold.values()))


def _paired_distances(points: list[Point], gold_points: list[Point]) -> list[float]:
    """Pairs the nearest first. Squared distances are exact, so ties always go to the earlier point."""
    pairs = sorted(
        ((x - gold_x) ** 2 + (y - gold_y) ** 2, index, gold_index)
        for index, (x, y) in enumerate(points)
        for gold_index, (gold_x, gold_y) in enumerate(gold_points)
    )
    distances, used, gold_used = [], set(), set()
    for squared, index, gold_index in pairs:
        if index not in used and gold_index not in gold_used:
            used.add(index)
            gold_used.add(gold_index)
            distances.append(math.sqrt(squared))
    return distances
