"""SmolVLM-256M-Instruct learns to count the circles in generated pictures.

gfcr train benchmarks/count_circles.py --workdir build/count_circles
"""

import re

import numpy as np
from PIL import Image, ImageDraw

import gfcr_jax as gfcr

SIDE, CELLS = 256, 4
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def pictures(count, seed):
    """One to six circles, each in a cell of its own. Every count is equally common."""
    rng, cell = np.random.default_rng(seed), SIDE // CELLS
    for index in range(count):
        image, circles = Image.new("RGB", (SIDE, SIDE), "white"), 1 + index % 6
        for place in rng.choice(CELLS**2, circles, replace=False):
            radius = rng.integers(14, 26)
            centre = cell * np.array(divmod(place, CELLS)) + rng.integers(radius + 2, cell - radius - 1, 2)
            ImageDraw.Draw(image).circle(centre.tolist(), int(radius), str(rng.choice(COLOURS)))
        yield {"prompt": "How many circles? Answer with a number.", "image": image, "answer": str(circles)}


def first_number(completions, answer, **columns):
    """Digits or a word, anywhere in the text, so that no gain comes from the format."""
    found = (re.search(rf"\d+|\b({'|'.join(WORDS)})\b", text.lower()) for text in completions)
    return [
        float(bool(number) and number[0] in (gold, WORDS[int(gold)]))
        for number, gold in zip(found, answer, strict=True)
    ]


def get_config():
    config = gfcr.default_config()
    config.model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config.data.train, config.data.eval = list(pictures(240, seed=0)), list(pictures(300, seed=1))
    config.data.image_options = {"do_image_splitting": False, "max_image_size": {"longest_edge": SIDE}}
    config.reward = first_number
    config.steps, config.eval.every, config.checkpoint.every = 90, 30, 0
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 64, 6
    config.sampling.stop = ["\n"]  # the model goes on to explain itself
    config.optimizer.learning_rate = 1e-5
    return config
