"""JetStream's Driver: as a scheduler for training, and behind a gRPC server."""

from gfcr_jax.serving._engine import DriverEngine
from gfcr_jax.serving._scheduler import DriverScheduler
from gfcr_jax.serving._server import serving
from gfcr_jax.serving._servicer import Servicer
