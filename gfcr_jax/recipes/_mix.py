"""The library's own mix of the published methods."""

from ml_collections import ConfigDict

from gfcr_jax.recipes._basic import april
from gfcr_jax.recipes._control import with_half_groups
from gfcr_jax.recipes._recipe import Recipe
from gfcr_jax.recipes._replay import with_early_replay


def gfcr(config: ConfigDict) -> Recipe:
    """A mix of partial rollouts, AR3PO's half groups, and ReMix's replay and loss.

    Paper: This library's own design.
    """
    # Replay stops early, because the quickstart's accuracy otherwise stays near or under 0.5.
    return with_early_replay(with_half_groups(april(config), config), config)
