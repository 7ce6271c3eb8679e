"""Sampling: the paged decode core, its JetStream engine, and the scheduler that drives it inside the step."""

from gfcr_jax.engine._compat import import_jetstream
from gfcr_jax.engine._core import DecodeCore
from gfcr_jax.engine._in_step import InStepScheduler, rollout_seeds
from gfcr_jax.engine._inputs import Lookups, whole_sequences
from gfcr_jax.engine._jetstream import Engine, Prefix, Request, engine_api, unpack
from gfcr_jax.engine._routing import Routing
from gfcr_jax.engine._sampling import SamplingRule, tempered_logits
from gfcr_jax.engine._sizes import Sizes, Tuning
from gfcr_jax.engine._state import NO_PAGE, DecodeState
from gfcr_jax.engine._stop.automaton import stop_strings
from gfcr_jax.engine._stop.turns import turn_start
from gfcr_jax.engine._stored import BLOCK_AXES, StoredSequences, from_blocks, to_blocks
from gfcr_jax.engine._usage import Usage
