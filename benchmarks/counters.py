"""Counts the KV that one data shard holds and reads, at the lengths of two papers and with each kernel.

python benchmarks/counters.py [greso april]

The scheduler, the pages and each kernel's plan are real. The model is tiny, and attention's arithmetic is
left out, since no count depends on it. Responses are log-normal, and prompts have about 140 tokens.
"""

import dataclasses
import functools
import sys

import jax
import numpy as np

from gfcr_jax import models
from gfcr_jax.engine import DecodeCore, Engine, Prefix, Request, SamplingRule, Sizes
from gfcr_jax.step import Target

GROUP_SIZE, LONGEST_PROMPT = 8, 180
# Groups, slots, the median response and its limit.
PAPERS = {"greso": (16, 128, 650, 4096), "april": (8, 32, 6200, 16_384)}
MODEL = models.DecoderConfig(
    **dict.fromkeys(("vocab_size", "hidden_size", "mlp_size"), 4),
    **dict.fromkeys(("num_layers", "num_heads", "num_kv_heads"), 1),
    head_size=2,
    max_positions=2**15,
    rope_theta=1e4,
)
REAL_HEADS = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128}  # Qwen3-4B's, which the kernels plan for


@dataclasses.dataclass(frozen=True)
class PlansOnly:
    """A kernel that plans and counts as the real one does, and computes nothing."""

    real: object

    def __getattr__(self, name):
        return getattr(self.real, name)

    def empty(self, pages, kv_heads, scratch):
        return ()

    def write(self, pages, *new):
        return pages

    def attend(self, q, *rest):
        return q


class CountingCore(DecodeCore):
    @functools.cached_property
    def kernel(self):
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return PlansOnly(DecodeCore(**fields | {"config": dataclasses.replace(MODEL, **REAL_HEADS)}).kernel)


def count(paper: str, platform: str) -> dict[str, float]:
    groups, slots, median, limit = PAPERS[paper]
    defaults, random = Target.planned(platform, 1).defaults, np.random.default_rng(0)
    sizes = Sizes(
        groups=groups,
        members=GROUP_SIZE,
        max_prompt_tokens=LONGEST_PROMPT,
        max_length=LONGEST_PROMPT + limit,
        slots=slots,
        tuning=defaults.decoding,
    )
    options = {"eos_ids": (), "rule": SamplingRule(), "platform": platform}
    engine = Engine(CountingCore(config=MODEL, dtype=defaults.dtype, sizes=sizes, **options))
    state, insert = engine.init_decode_state(), jax.jit(engine.insert)
    for group, prompt in enumerate(random.integers(100, LONGEST_PROMPT, groups)):
        for member, length in enumerate(random.lognormal(np.log(median), 0.7, GROUP_SIZE)):
            request = Request(np.zeros(2, np.uint32), 0.0, 0, min(int(length), limit), serial=group)
            prefix = Prefix(np.zeros(sizes.max_length, np.int32), int(prompt), request)
            state = insert(prefix, state, group * GROUP_SIZE + member)

    model = models.Decoder(MODEL)
    usage = jax.lax.while_loop(
        lambda state: state.requests.running.any(), lambda state: engine.generate(model, state)[0], state
    ).usage
    metrics = usage.metrics(0, slots=slots, drafts=False, reuse_kv=False)
    return {name: float(metrics[f"decode/{name}"]) for name in ("kv_held", "kv_read", "prefill_ratio")}


def main(*papers: str) -> None:
    print(
        "| Lengths | Platform | KV held / live | Read / needed | Prefilled / needed |\n|---|---|---|---|---|"
    )
    for paper in papers or PAPERS:
        for platform in ("tpu", "cuda", "rocm", "cpu"):
            figures = " | ".join(f"{value:.2f}" for value in count(paper, platform).values())
            print(f"| {paper} | {platform} | {figures} |", flush=True)


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(PAPERS):
        sys.exit(__doc__)
    main(*sys.argv[1:])
