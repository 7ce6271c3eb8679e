"""Switches JAX's persistent compile cache on, unless the user has configured it."""

import os
from pathlib import Path

_MAX_BYTES = 4 * 2**30


def keep_compiled_programs() -> None:
    """Sets `jax_compilation_cache_dir` if it is unset. An empty value means no cache, and is kept."""
    import jax

    # Only a job's first process writes, so on several hosts the user must name a folder that they share.
    if jax.config.values["jax_compilation_cache_dir"] is not None or jax.process_count() > 1:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gfcr_jax", "compiled")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever can write here can run code
    except (OSError, RuntimeError):  # no home, or a read-only one
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        if jax.config.values["jax_compilation_cache_max_size"] == -1:
            jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
