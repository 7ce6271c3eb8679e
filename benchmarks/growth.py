"""Grows one size of a step at a time, and compares the step's cost before and after.

python benchmarks/growth.py [CASE ...] [--steps 30] [--config.KEY=VALUE ...]

prompts, limit, batch   The quickstart with ten times as many.
unused_limit            The quickstart at 32 groups, with a limit of 4,096 new tokens against 64.
long_prompt             A random model of two layers, 128 wide, with 8 x 4 rollouts of up to 256 tokens.
                        One of the eight prompts has 2,000 tokens, against all having 16.

The learner runs in full but at a learning rate of 0, so that answers keep their lengths. The two sides take
their steps in turn, and times are medians. Memory is the compiled step's: its arguments and its temporaries.
A flag cannot change a key that its case sets.
"""

import argparse
import dataclasses
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from throughput import stopwatch

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.cli import loaded_config
from gfcr_jax.training import resolve_recipe

CONTEXT = 2**16
COLUMNS = "Step, ms", "Decoding, ms", "The rest, ms", "Tokens a step", "Trained", "MiB", "Compiling, s"


def tenfold_prompts(config, folder: Path) -> tuple[dict, dict]:
    return {}, {"data.train": quickstart.problems("train", 10 * len(config.data.train))}


def tenfold_limit(config, folder: Path) -> tuple[dict, dict]:
    return {}, {"sampling.max_new_tokens": 10 * config.sampling.max_new_tokens}


def tenfold_batch(config, folder: Path) -> tuple[dict, dict]:
    return {}, {"batch.groups": 10 * config.batch.groups}


def unused_limit(config, folder: Path) -> tuple[dict, dict]:
    return {"batch.groups": 32, "sampling.max_new_tokens": 64}, {"sampling.max_new_tokens": 4096}


def spread(completion_ids: list[list[int]], **columns) -> list[float]:
    """Differs within a group, so that every rollout is trained."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def long_prompt(config, folder: Path) -> tuple[dict, dict]:
    def rows(*lengths: int) -> list[dict[str, str]]:
        digits = np.random.default_rng(0).integers(10, size=(len(lengths), 2000)).astype(str)
        return [{"prompt": "".join(row[:length])} for row, length in zip(digits, lengths, strict=True)]

    # One token in 256 is EOS, so about a third of the rollouts reach the limit.
    sizes = {"vocab_size": 256, "hidden_size": 128, "mlp_size": 512, "head_size": 32}
    shape = dataclasses.replace(gfcr.models.read_config(config.model), **sizes)
    gfcr.models.save(gfcr.models.Decoder(shape), folder / "random")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(quickstart.MODEL / name, folder / "random")
    before = {
        "model": str(folder / "random"),
        "reward": gfcr.filter.reward(spread),
        "data.train": rows(*[16] * 8),
        "batch.groups": 8,
        "batch.group_size": 4,
        "sampling.max_prompt_tokens": 2000,
        "sampling.max_new_tokens": 256,
    }
    return before, {"data.train": rows(2000, *[16] * 7)}


# Each returns the config keys that both sides have, and those that the grown side changes.
CASES = {
    "prompts": tenfold_prompts,
    "limit": tenfold_limit,
    "batch": tenfold_batch,
    "unused_limit": unused_limit,
    "long_prompt": long_prompt,
}


def with_long_context(folder: Path) -> str:
    """A copy of the quickstart's model that allows the longer limits."""
    shutil.copytree(quickstart.MODEL, folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": CONTEXT}))
    return str(folder)


def timing_decoding(config, seconds: dict[int, float]) -> gfcr.recipes.Recipe:
    """The config's recipe, which now adds up the seconds that each step's generator takes."""
    recipe = resolve_recipe(config)
    parts = list(recipe.chain.parts)
    at = [part.phase for part in parts].index("generate")
    parts[at : at + 1] = stopwatch("start", -1, seconds), parts[at], stopwatch("stop", 1, seconds)
    return dataclasses.replace(recipe, chain=gfcr.chain(*parts))


def measured_steps(case: str, flags: list[str], *, grown: bool) -> Iterator[tuple[float, ...]]:
    """Takes steps on one side of a case, and yields the `COLUMNS` of each."""
    decoding: dict[int, float] = {}
    with loaded_config("quickstart", flags) as config, tempfile.TemporaryDirectory() as folder:
        config.model, config.optimizer.learning_rate = with_long_context(Path(folder, "model")), 0.0
        config.data.eval = None
        shared, changes = CASES[case](config, Path(folder))
        config.update_from_flattened_dict(shared | changes if grown else shared)
        config.pipeline = timing_decoding(config, decoding)
        algorithm = gfcr.build(config)
        state, policy, table = algorithm.init(), algorithm.policy, algorithm.prompts
    start = time.perf_counter()
    step = algorithm.program.step.lower(state, policy, table).compile()
    compiling, memory = time.perf_counter() - start, step.memory_analysis()
    mebibytes = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**20
    with algorithm:
        while True:
            start = time.perf_counter()
            state, metrics = algorithm.step(state)
            whole, decoded = 1e3 * (time.perf_counter() - start), 1e3 * decoding[int(state.step)]
            tokens = int(metrics["tokens/generated"]), int(metrics["tokens/trained"])
            yield whole, decoded, whole - decoded, *tokens, mebibytes, compiling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help="all by default")
    parser.add_argument("--steps", type=int, default=30)
    args, flags = parser.parse_known_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    print(f"| Case | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    for case in args.cases or CASES:
        sides = [measured_steps(case, flags, grown=grown) for grown in (False, True)]
        steps = [[next(side) for side in sides] for _ in range(args.steps + 1)]
        for side in sides:
            side.close()
        before, after = np.median(steps[1:], axis=0)
        for name, row, digits in (("before", before, 1), ("after", after, 1), ("ratio", after / before, 2)):
            print(f"| {case}, {name} | {' | '.join(f'{cell:.{digits}f}' for cell in row)} |", flush=True)


if __name__ == "__main__":
    main()
