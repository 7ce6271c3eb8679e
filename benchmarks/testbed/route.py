"""Planning: walk across a 12 x 12 town without entering a flooded square. Many answers are right.

The prompt `c4 e5 =` may be answered by `d4 d5 e5 .` The base model knows the town, but not where the floods
are, and it has a habit in each square. So it must learn which squares to avoid, and then the detours.
"""

import functools
import itertools
from collections import deque

import numpy as np
from task import Task

SIDE, FLOODS, LONGEST_WALK_SEEN = 12, 20, 24
SQUARES = list(itertools.product(range(SIDE), repeat=2))
NAMES = {square: f"{'abcdefghijkl'[square[0]]}{square[1] + 1}" for square in SQUARES}
BY_NAME = {name: square for square, name in NAMES.items()}
_town = np.random.default_rng(1)
FLOODED = {SQUARES[index] for index in _town.choice(len(SQUARES), FLOODS, replace=False)}
HABITS = dict(zip(SQUARES, _town.integers(2, size=len(SQUARES)), strict=True))
"""The axis along which the base model prefers to leave each square."""
OTHER_AXIS, WRONG_WAY = 0.06, 0.006


def neighbours(square):
    x, y = square
    return [each for each in ((x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)) if each in NAMES]


@functools.cache
def distances(start):
    """Moves from `start` to each square that can be reached without getting wet."""
    found, queue = {start: 0}, deque([start])
    while queue:
        square = queue.popleft()
        for each in neighbours(square):
            if each not in found and each not in FLOODED:
                found[each] = found[square] + 1
                queue.append(each)
    return found


def draw_problem(rng):
    while True:
        start, moves = SQUARES[rng.integers(len(SQUARES))], round(rng.lognormal(np.log(3.5), 0.7))
        goals = [square for square, distance in distances(start).items() if distance == moves]
        if moves and goals and start not in FLOODED:
            goal = NAMES[goals[rng.integers(len(goals))]]
            return [NAMES[start], goal], goal, moves


def is_correct(prompt, response, goal):
    walk = [BY_NAME.get(name) for name in (prompt[0], *response)]
    if None in walk or FLOODED & set(walk):
        return False
    return walk[-1] == BY_NAME[goal] and all(b in neighbours(a) for a, b in itertools.pairwise(walk))


def draw_demonstration(rng):
    start, goal = (SQUARES[index] for index in rng.choice(len(SQUARES), 2, replace=False))
    walk = [start]
    while walk[-1] != goal:
        here, options = walk[-1], neighbours(walk[-1])
        weights = np.array([_liking(here, each, goal) for each in options]).cumsum()
        walk.append(options[weights.searchsorted(rng.random() * weights[-1])])
    if len(walk) > LONGEST_WALK_SEEN:
        return draw_demonstration(rng)
    return [NAMES[start], NAMES[goal]], [NAMES[square] for square in walk[1:]]


def _liking(here, there, goal):
    axis = int(here[0] == there[0])
    if abs(there[axis] - goal[axis]) > abs(here[axis] - goal[axis]):
        return WRONG_WAY
    return 1.0 if axis == HABITS[here] or here[1 - axis] == goal[1 - axis] else OTHER_AXIS


TASK = Task(
    name="route",
    words=list(BY_NAME),
    draw_problem=draw_problem,
    is_correct=is_correct,
    draw_demonstration=draw_demonstration,
    pretraining=((1500, 5e-3), (400, 5e-4)),
    demonstration_tokens=LONGEST_WALK_SEEN + 4,
    max_prompt_tokens=3,
    max_new_tokens=32,
)
get_config = TASK.config
