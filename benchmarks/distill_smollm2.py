"""SmolLM2-360M-Instruct teaches SmolLM2-135M-Instruct on short everyday requests, with no reward.

gfcr train benchmarks/distill_smollm2.py --workdir build/distill_smollm2
"""

import gfcr_jax as gfcr

REQUESTS = (
    "Describe {} in one sentence.",
    "Give one surprising fact about {}.",
    "Why do people care about {}?",
    "Ask a good question about {}.",
    "Explain {} to a child.",
    "Write the first line of a poem about {}.",
)
TOPICS = (
    *("rivers", "bees", "chess", "volcanoes", "bread", "the moon", "trains", "music", "glaciers", "maps"),
    *("coffee", "whales", "clocks", "deserts", "libraries", "bridges", "rain", "forests", "money", "sleep"),
    *("bicycles", "stars", "gardens", "islands", "paper", "wolves", "salt", "mirrors", "wind", "football"),
    *("castles", "tea", "magnets", "owls", "painting", "ships", "snow", "rice", "telephones", "caves"),
)
HELD_OUT_TOPICS = ("honey", "earthquakes", "violins", "penguins", "glass", "airports", "fire", "cheese")


def requests(topics):
    return [request.format(topic) for topic in topics for request in REQUESTS]


def get_config():
    config = gfcr.default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.teacher = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.pipeline, config.reward = "distill", None
    config.data.train, config.data.eval = requests(TOPICS), requests(HELD_OUT_TOPICS)
    config.steps, config.eval.every, config.checkpoint.every = 36, 12, 0
    config.batch.groups = 16
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 64, 32
    config.optimizer.learning_rate = 2e-5
    return config
