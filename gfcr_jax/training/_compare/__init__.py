"""`gfcr.compare`."""

from gfcr_jax.training._compare._grid import settings_of
from gfcr_jax.training._compare._sweep import COMPARISON_PAGE, compare, compare_in
