"""Joins this process to its job, and checks that it got the devices asked for."""

import os
from pathlib import Path

from gfcr_jax.cluster._membership import LOOPBACK, Membership, read_membership, whole_number
from gfcr_jax.errors import UserError, require
from gfcr_jax.xla_flags import allow_slow_host_calls

PLATFORMS = ("auto", "cpu", "tpu", "cuda", "rocm")

_INSTALL = {
    "tpu": 'On a TPU VM, run: pip install "jax[tpu]=={version}"',
    "cuda": 'On a machine with an NVIDIA GPU, run: pip install "jax[cuda13]=={version}" '
    "(cuda12 for drivers older than 580)",
    "rocm": 'On a machine with an AMD GPU and ROCm 7, run: pip install "jax[rocm7-local]=={version}"',
}
# At exit a process waits this long for the others, even when it has failed and they are waiting for it.
_SHUTDOWN_SECONDS = 60
_COMPILE_CACHE_BYTES = 4 * 2**30


def initialize(platform: str = "auto", devices: int | None = None) -> None:
    """Prepares JAX for training. Call it before anything creates an array; calling it again is harmless.

    It connects to other processes only when a launcher's `GFCR_*` variables or a multi-task `srun` step
    ask for that. Install a SIGTERM handler afterwards, because connecting replaces any that is there.

    Args:
        platform: "cpu", "tpu", "cuda" or "rocm" to insist on one. "auto" takes the launcher's, else JAX's.
        devices: how many devices all processes must have together. None takes the launcher's count, if any.

    Raises:
        UserError: if the platform or the number of devices is not the one asked for, or the devices
            belong to several processes that are not connected.
    """
    platform = _chosen_platform(platform)
    require(devices is None or devices >= 1, f"config.devices is {devices}, but must be at least 1.")
    if devices is None and os.environ.get("GFCR_DEVICES"):
        devices = whole_number("GFCR_DEVICES")
    allow_slow_host_calls()  # again, since a config file may have replaced XLA_FLAGS

    import jax
    from jax._src import xla_bridge

    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif (allowed := jax.config.values["jax_platforms"]) and "cpu" not in allowed.split(","):
        # Rewards are called through `io_callback`, which puts their arguments on a CPU device.
        require(
            not xla_bridge.backends_are_initialized(),
            f"JAX started with JAX_PLATFORMS={allowed!r}, but rewards run on the CPU. "
            f"Set JAX_PLATFORMS={allowed},cpu before Python starts.",
        )
        jax.config.update("jax_platforms", f"{allowed},cpu")
        # With the CPU allowed, JAX would fall back to it where it finds no GPU.
        if platform == "auto" and allowed in PLATFORMS:
            platform = allowed
    if not jax.distributed.is_initialized() and (membership := read_membership(platform)):
        _connect(membership)
    if platform != "auto":
        _check_platform(platform)
    require(
        jax.process_count() == 1 or jax.distributed.is_initialized(),
        f"These devices belong to {jax.process_count()} hosts, whose processes are not connected and so "
        "could not save a checkpoint. Start them with `gfcr launch`, or set GFCR_DISCOVERY on every host: "
        "gcetpu on TPU VMs, gketpu on GKE.",
    )
    if devices is not None and jax.device_count() != devices:
        raise UserError(
            f"{devices} devices were asked for, but JAX found {jax.device_count()} ({jax.default_backend()}) "
            f"in {jax.process_count()} process(es), {jax.local_device_count()} of them in this one. "
            "Start every host with `gfcr launch` or `srun`, check CUDA_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES "
            "and JAX_LOCAL_DEVICE_IDS, or correct config.devices."
        )
    _keep_compiled_programs()


def _chosen_platform(configured: str) -> str:
    launched = os.environ.get("GFCR_PLATFORM") or "auto"
    for name, value in (("config.platform", configured), ("GFCR_PLATFORM", launched)):
        require(value in PLATFORMS, f"{name} is {value!r}, but must be one of {', '.join(PLATFORMS)}.")
    require(
        "auto" in (configured, launched) or configured == launched,
        f"config.platform is {configured}, but the job was launched for {launched}. "
        f"Launch it for {configured}, or pass --config.platform={launched}.",
    )
    return launched if configured == "auto" else configured


def _connect(membership: Membership) -> None:
    import jax
    from jax._src import xla_bridge

    require(
        not xla_bridge.backends_are_initialized(),
        "JAX was used before the processes were connected. Create no arrays when the config file is "
        "loaded, or call gfcr_jax.cluster.initialize() at its top.",
    )
    on_loopback = (membership.coordinator_address or "").startswith(f"{LOOPBACK}:")
    try:
        jax.distributed.initialize(
            **membership._asdict(),
            coordinator_bind_address=membership.coordinator_address if on_loopback else None,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
    except (ValueError, KeyError, OSError) as error:
        if membership.coordinator_address:
            raise
        advice = _INSTALL["tpu"].format(version=jax.__version__)
        raise UserError(f"JAX could not find the hosts of this TPU slice ({error}). {advice}") from error
    if on_loopback:
        _keep_cpu_collectives_on_loopback()


def _keep_cpu_collectives_on_loopback() -> None:
    """Gloo listens on the address of the machine's host name, and JAX has no public setting for that."""
    import jax.extend.backend
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_client() -> "_jax.Client":
        client = distributed.global_state.client
        assert client is not None
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=LOOPBACK))

    jax.extend.backend.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _check_platform(platform: str) -> None:
    import jax

    try:
        if jax.devices(platform) == jax.devices():
            return
        found = f"JAX is already running on {jax.default_backend()}"
        wanted = "cpu" if platform == "cpu" else f"{platform},cpu"
        advice = f"Set JAX_PLATFORMS={wanted} before Python starts."
    except (RuntimeError, AssertionError) as error:  # JAX asserts when JAX_PLATFORMS leaves it nothing
        found = f"JAX has no such device here ({str(error).rstrip('.') or 'no backend started'})"
        advice = _INSTALL.get(platform, "").format(version=jax.__version__)
        allowed = os.environ.get("JAX_PLATFORMS")
        if allowed and platform not in allowed.split(","):
            advice = f"JAX_PLATFORMS={allowed} hides it, so unset that. {advice}"
    raise UserError(f"The platform {platform} was asked for, but {found}. {advice}")


def _keep_compiled_programs() -> None:
    """Switches JAX's persistent compile cache on, unless its folder is set. An empty one means no cache."""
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
            jax.config.update("jax_compilation_cache_max_size", _COMPILE_CACHE_BYTES)
