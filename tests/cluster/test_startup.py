import os
import subprocess
import sys

import pytest

from gfcr_jax import UserError, cluster

STEP = {
    "SLURM_JOB_ID": "1234",
    "SLURM_STEP_NODELIST": "gpu[007-008,011],other",
    "SLURM_NTASKS": "2",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
}
EIGHT = "0,1,2,3,4,5,6,7"


@pytest.fixture
def start(monkeypatch):
    """Calls `initialize` in an environment, and returns what JAX was asked to connect with."""
    for name in list(os.environ):
        if name.startswith(("GFCR_", "SLURM_", "JAX_LOCAL", "JAX_COORD")) or "VISIBLE_DEVICES" in name:
            monkeypatch.delenv(name)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    import jax

    jax.config.update("jax_platforms", "cpu")
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda **arguments: calls.append(arguments))
    monkeypatch.setattr("jax.distributed.is_initialized", lambda: bool(calls))
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
    monkeypatch.setattr("gfcr_jax.cluster._startup._keep_cpu_collectives_on_loopback", lambda: None)

    def start(env, *arguments):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        cluster.initialize(*arguments)
        cluster.initialize(*arguments)
        assert len(calls) <= 1
        return calls[0] if calls else None

    return start


def test_importing_the_package_leaves_jax_alone():
    code = "import sys, gfcr_jax.cluster; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"GFCR_PROCESSES": "1"},
        {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"},  # a batch script without srun
        STEP | {"SLURM_STEP_NUM_TASKS": "1"},  # a shell inside a larger allocation
        {"TPU_WORKER_HOSTNAMES": "a,b", "KUBERNETES_SERVICE_HOST": "cluster"},
    ],
)
def test_nothing_connects_unless_asked(start, env):
    assert start(env) is None


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE"])
def test_one_task_per_node_gets_all_its_gpus(start, variable):
    call = start(STEP | {variable: "8" if variable.startswith("SLURM") else EIGHT})
    assert call["local_device_ids"] == list(range(8))
    assert call["coordinator_address"].startswith("gpu007:")
    assert (call["num_processes"], call["process_id"]) == (2, 1)
    assert call["cluster_detection_method"] == "deactivate"


@pytest.mark.parametrize(("node", "ids"), [("1", [1]), ("2", [4, 5, 6, 7])])
def test_tasks_share_out_the_gpus(start, node, ids):
    layout = {"SLURM_NTASKS": "18", "SLURM_STEP_TASKS_PER_NODE": "8(x2),2", "SLURM_NODEID": node}
    assert (
        start(STEP | layout | {"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": EIGHT})["local_device_ids"]
        == ids
    )


def test_gpus_per_task_is_refused(start):
    with pytest.raises(UserError, match="not --gpus-per-task"):
        start(STEP | {"SLURM_NTASKS": "16", "CUDA_VISIBLE_DEVICES": "3"})


@pytest.mark.parametrize(("env", "devices"), [({}, 4096), ({"GFCR_DEVICES": "4096"}, None)])
def test_another_device_count_stops_the_run(start, env, devices):
    with pytest.raises(UserError, match="4096 devices were asked for, but JAX found"):
        start(env, "auto", devices)


def test_a_slurm_step_on_one_node_stays_on_loopback(start):
    assert start(STEP | {"SLURM_STEP_NUM_NODES": "1"})["coordinator_bind_address"].startswith("127.0.0.1:")


@pytest.mark.parametrize(("platform", "extra"), [("tpu", "tpu"), ("cuda", "cuda13"), ("rocm", "rocm7-local")])
def test_the_cpu_in_place_of_an_accelerator_says_what_to_install(start, platform, extra):
    with pytest.raises(UserError, match=rf'JAX_PLATFORMS=cpu hides it.*pip install "jax\[{extra}\]=='):
        start({}, platform)


@pytest.fixture
def only(start, monkeypatch):
    """Sets JAX's platforms. Its CPU backend is running by then, so no other is ever started."""
    import jax

    jax.devices()
    yield lambda platforms: jax.config.update("jax_platforms", platforms)
    jax.config.update("jax_platforms", "cpu")


def test_the_cpu_is_allowed_beside_an_accelerator_but_not_in_its_place(start, only):
    import jax

    only("cuda")
    with pytest.raises(UserError, match="The platform cuda was asked for"):
        start({})
    assert jax.config.jax_platforms == "cuda,cpu"


def test_jax_started_without_the_cpu_is_refused(start, only, monkeypatch):
    only("tpu")
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: True)
    with pytest.raises(UserError, match="Set JAX_PLATFORMS=tpu,cpu"):
        start({})


def test_the_advice_for_another_backend_keeps_the_cpu(start, monkeypatch):
    monkeypatch.setattr("jax.devices", lambda platform="cpu": [platform])
    with pytest.raises(UserError, match="Set JAX_PLATFORMS=tpu,cpu"):
        start({}, "tpu")


def test_hosts_of_a_slice_that_are_not_connected_are_refused(start, monkeypatch):
    monkeypatch.setattr("jax.process_count", lambda: 4)
    with pytest.raises(UserError, match=r"4 hosts.*gfcr launch"):
        start({})
    assert start({"GFCR_DISCOVERY": "gcetpu"})


@pytest.mark.parametrize("method", ["gcetpu", "gketpu"])
def test_a_tpu_launcher_asks_for_its_own_discovery(start, method):
    assert start({"GFCR_DISCOVERY": method})["cluster_detection_method"] == method


@pytest.mark.parametrize(
    ("env", "platform", "message"),
    [
        ({}, "gpu", "one of auto, cpu, tpu, cuda, rocm"),
        ({"GFCR_PLATFORM": "tpu"}, "cpu", "launched for tpu"),
        ({"GFCR_DISCOVERY": "yes"}, "auto", "gcetpu or gketpu"),
        ({"GFCR_PROCESS_ID": "0"}, "auto", "GFCR_PROCESSES"),
        ({"GFCR_PROCESSES": "2", "GFCR_PROCESS_ID": "2"}, "auto", "must be below"),
        ({"GFCR_PROCESSES": "2", "GFCR_PROCESS_ID": "0"}, "auto", "HOST:PORT"),
    ],
)
def test_mistakes_are_named(start, env, platform, message):
    with pytest.raises(UserError, match=message):
        start(env, platform)
