"""Shows what a run is doing: its report, its diagnosis, and the sinks for its metrics. It needs no JAX."""

from gfcr_jax.reporting._diagnosis import Finding
from gfcr_jax.reporting._report import Report, report

__all__ = ["Finding", "Report", "report"]
