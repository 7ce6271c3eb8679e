"""Recall: run a small machine until it halts. Only the exit is checked, so a wrong run can be lucky.

The machine has 64 states in four colours, and each state has four levers. A prompt chooses a lever for each
colour, and a first state: `red2 green0 blue3 grey1 s17 =`. The answer lists the states and ends at one of
eight exits: `s40 s9 exit5 .` The base model misremembers some levers, more or less firmly.
"""

import numpy as np
from task import Task

STATES, EXITS, LEVERS, LIMIT = 64, 8, 4, 32
COLOURS = ("red", "green", "blue", "grey")
NAMES = [*(f"s{state}" for state in range(STATES)), *(f"exit{each}" for each in range(EXITS))]
_machine = np.random.default_rng(1)
TABLE, MISREMEMBERED = _machine.integers(len(NAMES), size=(2, STATES, LEVERS))
# The chance that the base model's teacher pulls each lever correctly.
RECALL = np.where(
    _machine.random(TABLE.shape) < 0.4, np.exp(_machine.uniform(np.log(0.03), np.log(1.0), TABLE.shape)), 1
)


def _draw_run(rng, recall):
    """A prompt, and the states that follow. Runs that do not halt in time are drawn again."""
    while True:
        levers, run = rng.integers(LEVERS, size=len(COLOURS)), [rng.integers(STATES)]
        while run[-1] < STATES and len(run) < LIMIT - 2:
            lever = run[-1], levers[run[-1] % len(COLOURS)]
            run.append((TABLE if rng.random() < recall[lever] else MISREMEMBERED)[lever])
        if run[-1] >= STATES:
            program = [f"{colour}{lever}" for colour, lever in zip(COLOURS, levers, strict=True)]
            return [*program, NAMES[run[0]]], [NAMES[state] for state in run[1:]]


def draw_problem(rng):
    prompt, run = _draw_run(rng, np.ones_like(RECALL))
    return prompt, run[-1], len(run)


TASK = Task(
    name="execute",
    words=[*NAMES, *(f"{colour}{lever}" for colour in COLOURS for lever in range(LEVERS))],
    draw_problem=draw_problem,
    is_correct=lambda prompt, response, answer: response[-1:] == [answer],
    draw_demonstration=lambda rng: _draw_run(rng, RECALL),
    pretraining=((700, 5e-3), (200, 5e-4)),
    demonstration_tokens=LIMIT + 6,
    max_prompt_tokens=6,
    max_new_tokens=LIMIT,
)
get_config = TASK.config
