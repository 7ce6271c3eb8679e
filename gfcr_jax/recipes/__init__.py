"""Named methods, each a few lines over the same parts. `config.pipeline` takes a name or a function."""

from gfcr_jax.recipes._basic import april, cispo, dapo, dr_grpo, grpo, gspo, rloo
from gfcr_jax.recipes._control import (
    adaptthink,
    ar3po,
    dots,
    greso,
    knapsack_rl,
    mopps,
    reinforce_ada,
    sec,
    speed_rl,
    train_long_think_short,
    vade,
    vcrl,
)
from gfcr_jax.recipes._filter import decs, gfpo, prm, seed_grpo, shorterbetter, starpo_s
from gfcr_jax.recipes._generate import treerl, treerpo
from gfcr_jax.recipes._mix import gfcr
from gfcr_jax.recipes._recipe import Recipe
from gfcr_jax.recipes._replay import exgrpo, remix, repo, segment_replay, star

__all__ = [
    "Recipe",
    "adaptthink",
    "april",
    "ar3po",
    "cispo",
    "dapo",
    "decs",
    "dots",
    "dr_grpo",
    "exgrpo",
    "gfcr",
    "gfpo",
    "greso",
    "grpo",
    "gspo",
    "knapsack_rl",
    "mopps",
    "prm",
    "reinforce_ada",
    "remix",
    "repo",
    "rloo",
    "sec",
    "seed_grpo",
    "segment_replay",
    "shorterbetter",
    "speed_rl",
    "star",
    "starpo_s",
    "train_long_think_short",
    "treerl",
    "treerpo",
    "vade",
    "vcrl",
]
