"""A skill to extend: sort up to 24 distinct numbers under 32. Every token of the answer must be right.

The prompt `31 7 23 =` has the answer `7 23 31 .` The base model has briefly seen lists of up to four,
and no wrong answer. It loses its place in longer ones, so the hardest prompts teach only once it has
improved.
"""

import numpy as np
from task import Task

NUMBERS, LONGEST, LONGEST_SEEN = 32, 24, 4


def _draw_list(rng, count):
    numbers = rng.choice(NUMBERS, count, replace=False)
    return list(map(str, numbers)), list(map(str, np.sort(numbers)))


def draw_problem(rng):
    count = int(np.clip(round(rng.lognormal(np.log(6), 0.55)), 3, LONGEST))
    prompt, response = _draw_list(rng, count)
    return prompt, " ".join(response), count


TASK = Task(
    name="sort",
    words=list(map(str, range(NUMBERS))),
    draw_problem=draw_problem,
    is_correct=lambda prompt, response, answer: response == answer.split(),
    draw_demonstration=lambda rng: _draw_list(rng, rng.integers(2, LONGEST_SEEN + 1)),
    pretraining=((90, 3e-3), (15, 5e-4)),
    demonstration_tokens=2 * LONGEST_SEEN + 3,
    max_prompt_tokens=LONGEST + 1,
    max_new_tokens=32,
)
get_config = TASK.config
