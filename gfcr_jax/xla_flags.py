"""Lets the devices of one process wait for a slow reward.

One device calls the host while the others wait for it in a collective, and XLA aborts the process after a
minute of that. Only `XLA_FLAGS` can raise the limit, and XLA reads it once, when JAX first uses a device.
"""

import functools
import importlib.util
import logging
import os
import sys

_SECONDS = 7 * 24 * 3600  # rewards and tools have time limits of their own
# XLA aborts on a flag that it does not know. Every build of JAX from 0.10 has both, for CPU and GPU alike.
_LIMITS = {
    "cpu": "--xla_cpu_collective_call_terminate_timeout_seconds",
    "gpu": "--xla_gpu_first_collective_call_terminate_timeout_seconds",
}


def allow_slow_host_calls() -> None:
    """Adds the limits that the user has not set to `XLA_FLAGS`, unless XLA has read it already."""
    own = os.environ.get("XLA_FLAGS", "").strip()
    backends = sys.modules.get("jax._src.xla_bridge")
    is_too_late = backends is not None and backends.backends_are_initialized()
    names_a_file = own and not own.startswith("-")
    # libtpu is built apart from JAX and parses the variable itself. A TPU has no use for these flags.
    if is_too_late or names_a_file or importlib.util.find_spec("libtpu"):
        return
    added = [f"{flag}={_SECONDS}" for flag in _LIMITS.values() if flag not in own]
    os.environ["XLA_FLAGS"] = " ".join([*added, own]).strip()


@functools.cache
def warn_if_host_calls_are_limited(platform: str) -> None:
    """For a program that calls the host from several local devices. It warns once."""
    if platform in _LIMITS and _LIMITS[platform] not in os.environ.get("XLA_FLAGS", ""):
        logging.getLogger("gfcr_jax").warning(
            "XLA will abort this process if a reward or a tool takes over a minute. Import gfcr_jax before "
            "JAX first uses a device, or add %s=%d to XLA_FLAGS.",
            _LIMITS[platform],
            _SECONDS,
        )
