import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import types

import jax
import pytest

import gfcr_jax as gfcr
from gfcr_jax.attention import choose_implementation, choose_paged_kernel
from gfcr_jax.cli import main
from gfcr_jax.cli._config_file import loaded_config
from gfcr_jax.cluster import TpuSlice
from gfcr_jax.step import Target
from gfcr_jax.training._check._step import abstract_step, check
from tests import gpu_compiler
from tests.support import skip_reuse_and_drop, small_config


@pytest.mark.full
def test_memory_by_part_matches_the_arithmetic():
    report = check(small_config(pipeline="april", sampling__slots=5))
    weights = 4 * sum(leaf.size for leaf in jax.tree.leaves(gfcr.models.load(small_config().model)))
    assert report.memory["weights"] == weights
    assert report.memory["optimiser"] == pytest.approx(2 * weights, rel=0.01)
    # Five slots of 5 pages and 11 prompts of 3, with 16 positions in 2 layers of keys and values 64 wide.
    # The tables and tokens add 3%.
    assert report.memory["KV"] == pytest.approx(1.03 * (5 * 5 + 11 * 3) * 16 * 2 * 2 * 64 * 4, rel=0.01)
    assert report.memory["temporaries"] > weights
    assert "total" in str(report)


def test_a_run_that_cannot_fit_is_refused_with_the_settings_to_change():
    with pytest.raises(gfcr.UserError, match=r"(?s)does not fit.*for the KV, lower sampling.kv_bytes"):
        check(small_config(), Target("cpu", jax.devices()[:1], memory=2**20))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quickstart", "--tpu", "v9:2x2"], "is no TPU slice"),
        *(
            (["quickstart", "--gpu", name], "and a count, as in h100:8")
            for name in ("", "h100:0", "h100:", "t4:12", "b7:1")
        ),
        (["quickstart", "--config.learner.attention=splash"], "needs tpu, not cpu"),
        (["quickstart", "--config.mesh.fsdp=2"], "does not divide"),
        (["qwen3_4b_april", "--config.mesh.tensor=1", "--config.check.prompts=0"], "check.prompts"),
    ],
)
def test_mistakes_exit_2(arguments, message, capsys):
    assert main(["check", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"platform": "cuda"}, "config.platform is cuda"),
        ({"devices": 8}, "config.devices is 8"),
        ({"sampling.scheduler": "driver"}, "runs in one process"),
    ],
)
def test_a_config_that_asks_for_other_hardware_than_the_slice_is_refused(keys, message):
    with pytest.raises(gfcr.UserError, match=message):
        check(small_config(**keys), Target("tpu", [None] * 16, processes=4))


def test_without_the_gpu_compiler_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    assert main(["check", "quickstart", "--gpu", "H100:8"]) == 2
    assert 'pip install --upgrade "jax[cuda13]' in capsys.readouterr().err


def test_a_driver_that_cannot_hold_the_weights_and_kv_is_refused():
    with pytest.raises(gfcr.UserError, match=r"The Driver needs about.*Raise driver.devices"):
        check(small_config(sampling__scheduler="driver"), Target("cpu", jax.devices()[:1], memory=2**18))


@pytest.mark.parametrize(
    ("platform", "capabilities", "dtype"),
    [
        ("cuda", ["7.5"], "float32"),
        ("cuda", ["8.0", "7.0"], "float32"),
        ("cuda", ["8.0", "10.0"], "bfloat16"),
        ("rocm", ["gfx942"], "bfloat16"),
    ],
)
def test_gpus_before_ampere_compute_in_float32_and_with_no_fused_attention(platform, capabilities, dtype):
    target = Target(platform, [types.SimpleNamespace(compute_capability=each) for each in capabilities])
    assert target.defaults.dtype == dtype
    case = {"head_size": 64, "dtype": "bfloat16"}
    packed = choose_implementation(target.kernels, tokens=2048, windows=[None], **case)
    paged = choose_paged_kernel(target.kernels, heads=8, kv_heads=2, **case)
    is_fused = (platform, dtype) == ("cuda", "bfloat16")
    assert (packed, paged) == (("triton", "triton") if is_fused else ("dense", "bucketed"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "pipeline"),
    [
        ("cuda", skip_reuse_and_drop),
        ("rocm", skip_reuse_and_drop),
        pytest.param("cuda", "gfcr", marks=pytest.mark.full),
        pytest.param("rocm", "gfcr", marks=pytest.mark.full),
    ],
)
def test_with_a_jax_reward_and_portable_attention_the_step_lowers_for_gpus(platform, pipeline):
    reward = gfcr.filter.jax_reward(lambda completion_ids, answer: completion_ids[:, 1] == answer + 1)
    config = small_config(
        pipeline=pipeline, reward=reward, learner__attention="blockwise", checkpoint__poll_every=0
    )
    _, program, inputs, _ = abstract_step(config, Target(platform, jax.devices()[:1]))
    text = program.step.trace(*inputs).lower(lowering_platforms=(platform,)).as_text()
    assert "bf16" in text
    assert "callback" not in text


POD_STEP = """
import sys, jax
from gfcr_jax.cli._config_file import loaded_config
from gfcr_jax.training._check._step import abstract_step
from gfcr_jax.step._target import Target
from jax._src.pallas.mosaic import tpu_info

tpu_info.get_device_kind = lambda: "TPU v6 lite"  # the ragged kernel asks the mesh, whose devices are CPUs
with loaded_config(sys.argv[1]) as config:
    target = Target(sys.argv[2], jax.devices(), int(sys.argv[3]) * 2**30, calls_python=False)
    _, program, inputs, notes = abstract_step(config, target)
    program.step.trace(*inputs).lower(lowering_platforms=(target.platform,))
print(*notes)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "mesh"), [("qwen3_4b_april", "fsdp=8, tensor=8"), ("qwen25_math_7b_greso", "fsdp=8, tensor=4")]
)
def test_each_pod_config_lowers_for_the_slice_that_it_names_and_for_eight_amd_gpus(name, mesh):
    def lowered(platform, devices, gib):
        env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        command = [sys.executable, "-c", POD_STEP, name, platform, str(gib)]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    with loaded_config(name):
        [slice_name] = set(re.findall(r"--tpu (\S+)", sys.modules["gfcr_config"].__doc__))
    on_tpus = lowered("tpu", TpuSlice.parse(slice_name).chips, 31)
    assert mesh in on_tpus
    assert "splash attention" in on_tpus
    assert "blockwise attention" in lowered("rocm", 8, 144)


@pytest.mark.full
@gpu_compiler.needs_gpu_compiler
@pytest.mark.parametrize(
    ("config", "cards", "expected"),
    [
        ("quickstart", "t4", "1 x Tesla T4 (data=1, fsdp=1, tensor=1), float32"),
        ("qwen3_4b_april", "h100:8", "weights gathered in bfloat16, for each minibatch"),
        ("qwen25_math_7b_greso", "h100:8", "weights gathered in bfloat16, for each minibatch"),
        ("qwen3_30b_a3b_lora", "h100:8", "weights gathered in bfloat16"),
    ],
)
def test_the_gpu_compiler_fits_the_shipped_configs(config, cards, expected):
    command = [os.environ["GFCR_TEST_CUDA_PYTHON"], "-m", "gfcr_jax", "check", config, "--gpu", cards]
    env = os.environ | gpu_compiler.OPTIMISING
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1800, check=False)
    assert result.returncode == 0, result.stderr
    for fact in (
        expected,
        " 0 copies of the KV pool",
        " 0 data-dependent loops",
        " 0 across data shards and 0 of",
    ):
        assert fact in result.stdout
    assert "Involuntary full rematerialization" not in result.stderr


def check_for_tpu(*arguments):
    """In a process of its own. GFCR_TEST_LIBTPU may name a folder that holds the TPU compiler."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    if "GFCR_TEST_LIBTPU" in env:
        env["PYTHONPATH"] = env["GFCR_TEST_LIBTPU"]
    elif not importlib.util.find_spec("libtpu"):
        pytest.skip("needs libtpu")
    command = [sys.executable, "-m", "gfcr_jax", "check", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=1800, check=False)


@pytest.mark.full
def test_the_tpu_compiler_builds_the_quickstart():
    result = check_for_tpu(
        "quickstart", "--tpu", "v5e:2x2", "--config.pipeline=gfcr", "--config.mesh.tensor=2"
    )
    assert result.returncode == 0, result.stderr
    assert "4 x TPU v5 lite (data=1, fsdp=2, tensor=2), bfloat16" in result.stdout
    assert "splash attention" in result.stdout
    assert 0 < float(re.search(r"total +([\d.]+) GiB of 15.75", result.stdout)[1]) < 1


@pytest.mark.full
def test_the_learner_is_compiled_for_the_chips_that_the_driver_leaves():
    flags = ["--config.sampling.scheduler=driver", "--config.driver.devices=1"]
    result = check_for_tpu("quickstart", "--tpu", "v5e:2x2", *flags)
    assert result.returncode == 0, result.stderr
    assert "3 x TPU v5 lite (data=3," in result.stdout
    assert "on each of its 1 device(s)" in result.stdout


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["qwen3_4b_april", "--tpu", "v5e:2x4"], "lower sampling.kv_bytes"),
        # The parts known beforehand fit, so this refusal is the compiler's own.
        (
            [
                "quickstart",
                "--tpu",
                "v5e:2x2",
                "--config.learner.attention=dense",
                "--config.learner.microbatch_tokens=131072",
            ],
            "learner.microbatch_tokens",
        ),
    ],
)
def test_a_config_too_large_for_its_slice_is_refused(arguments, advice):
    result = check_for_tpu(*arguments)
    assert result.returncode == 2, result.stderr
    assert "does not fit" in result.stderr
    assert advice in result.stderr
