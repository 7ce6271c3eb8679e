"""Runs transforms over scripted lengths and outcomes, with no model, and checks the invariants."""

from gfcr_jax.testing._run import ScriptedRun, by_prompt
from gfcr_jax.testing._stand_ins import RIGHT, WRONG

__all__ = ["RIGHT", "WRONG", "ScriptedRun", "by_prompt"]
