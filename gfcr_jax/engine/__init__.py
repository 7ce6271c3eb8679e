"""Sampling: the decode core, its JetStream engine, and the scheduler that drives it inside the step."""

from gfcr_jax.engine._compat import import_jetstream
from gfcr_jax.engine._core import DecodeCore, Prefix, Request, Slots
from gfcr_jax.engine._in_step import DecodeState, InStepScheduler, Usage, initial_state, place_state
from gfcr_jax.engine._jetstream import Engine, engine_api, unpack_sample
from gfcr_jax.engine._sampling import Truncation, tempered_logits
from gfcr_jax.engine._stop import stop_strings
from gfcr_jax.engine._turns import turn_start
