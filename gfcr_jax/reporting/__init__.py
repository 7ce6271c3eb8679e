"""Shows what a run is doing: its report, its diagnosis, and the sinks for its metrics. It needs no JAX."""

from gfcr_jax.reporting._arrivals import Arrival, Curve
from gfcr_jax.reporting._changes import CONFIG, Change, in_words, read_config_record
from gfcr_jax.reporting._comparison import Comparison, comparison
from gfcr_jax.reporting._costs import COMPILED, Goal, spent_tokens
from gfcr_jax.reporting._diagnosis import Diagnosis, Finding
from gfcr_jax.reporting._report import Report, report
from gfcr_jax.reporting._sinks import Sinks

__all__ = ["Arrival", "Comparison", "Finding", "Report", "report"]
