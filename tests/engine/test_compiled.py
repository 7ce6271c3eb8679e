"""What the compilers make of the whole step's passes, for hardware that is not here."""

import collections
import dataclasses
import json
import os
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import gfcr_jax as gfcr
from gfcr_jax.step import Target
from gfcr_jax.training import gpu_target
from gfcr_jax.training._check._counters import Counters, _moved, copies, lines_in_loops, spans_data_axes
from gfcr_jax.training._check._step import abstract_step
from tests import gpu_compiler

VOCAB, TENSOR = 50_002, 2
Kv, Holders = collections.namedtuple("Kv", "pages recurrent"), collections.namedtuple("Holders", "matrices")
HYBRID = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 16,
    "active_experts": 2,
    "shared_expert_size": 256,
    "delta": gfcr.models.DeltaConfig(layers=(0,), key_heads=4, value_heads=8, key_size=128, value_size=128),
}


def step_for(target, pipeline="april", layers=1, is_hybrid=False, **keys):
    config = gfcr.default_config()
    sizes = {"hidden_size": 256, "mlp_size": 512, "num_layers": layers, "num_heads": 8, "num_kv_heads": 4}
    sizes |= HYBRID if is_hybrid else {}
    config.check.model = gfcr.models.DecoderConfig(
        vocab_size=VOCAB, head_size=128, max_positions=8192, rope_theta=1e6, **sizes
    )
    # A callback lowers only for the backend that is present.
    config.reward = gfcr.filter.jax_reward(lambda completion_ids: completion_ids[:, 0])
    config.model, config.pipeline, config.checkpoint.poll_every = "stand-in", pipeline, 0
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 128, 1920
    config.update_from_flattened_dict({key.replace("__", "."): value for key, value in keys.items()})
    _, program, inputs, _ = abstract_step(config, target)
    return program, inputs


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("{{0,1},{2,3},{4,5},{6,7}}", False),
        ("{{0,2,4,6},{1,3,5,7}}", True),
        ("[4,2]<=[8]", False),
        ("[2,4]<=[4,2]T(1,0)", True),
        ("mesh['fsdp'=4,'tensor'=2] {'fsdp'}", True),
        ("mesh['axis_0'=2,'axis_1'=1,'axis_2'=4], device_ids=([4,2]T(1,0)) {'axis_0'}", False),
    ],
)
def test_each_way_that_xla_writes_a_group_of_devices_is_read(groups, expected):
    assert spans_data_axes(f"all-reduce(%x), replica_groups={groups}, to_apply=%add", 8, TENSOR) == expected


def facts(platform, count, pipeline, keys=()):
    target = gpu_target(f"h100:{count}") if platform == "cuda" else Target("cpu", jax.devices(), 80 * 2**30)
    mesh = {"mesh__tensor": TENSOR, "sampling__top_k": 20} if count > 1 else {}
    program, inputs = step_for(target, pipeline, **mesh | dict(keys))
    hlo, core = program.step.lower(*inputs).compile().as_text(), program.sampler.engine.core
    loops = [line for line in hlo.splitlines() if " while(" in line]
    pages = jax.tree.leaves(jax.eval_shape(core.empty).pages)[0]
    moved = [shape for line in lines_in_loops(hlo, "passes") for _, shape in _moved(line)]
    return dataclasses.asdict(Counters.of(hlo, core)) | {
        "copies anywhere": copies(hlo.splitlines(), pages.size // count),
        "widest": max((size for shape in moved for size in shape), default=0),
        "all passes found": sum('passes/while"' in loop for loop in loops) == len(core.sizes.passes()),
        "microbatches found": any('microbatches/while"' in loop for loop in loops),
    }


def assert_shards_keep_to_themselves(found):
    assert found["all passes found"] and found["microbatches found"]
    assert found["pass_collectives"] > 0
    assert found["widest"] < VOCAB // TENSOR  # so no logits travel
    assert found["copies anywhere"] == []
    assert (found["across_data"], found["of_logits"], found["pool_copies"]) == (0, 0, 0)
    assert (found["microbatch_gathers"], found["head_reductions"]) == (0, 0)


def test_the_counters_see_each_fault():
    hlo = """
%pass (p: f32[]) -> f32[] {
  %a = f32[4,25001]{1,0} all-gather(%x), replica_groups={{0,1},{2,3}}
  %b = s32[] all-reduce(%x), replica_groups={{0,2},{1,3}}
  %c = f32[] while(%x), body=%inner
  %d = f32[] while(%x), body=%inner, backend_config={"known_trip_count":{"n":"2"}}
}
%inner (p: f32[]) -> f32[] {
  %e = bf16[5,3]{1,0} copy(%x)
  %k = f32[7,2]{0,1} copy(%x)
}
%microbatch (p: f32[]) -> f32[] {
  %f = (f32[64,512], f32[256,512]) all-gather-start(%x)
  %g = f32[50002,64]{1,0} reduce-scatter(%x)
}
ENTRY %main (p: f32[]) -> f32[] {
  %h = f32[] while(%x), body=%pass, metadata={op_name="step/passes/while"}
  %i = f32[] while(%x), body=%microbatch, metadata={op_name="step/microbatches/while"}
  %j = bf16[5,3]{1,0} copy(%x)
}
"""
    core = types.SimpleNamespace(
        config=types.SimpleNamespace(vocab_size=VOCAB, hidden_size=256, num_kv_heads=4, head_size=128),
        layout=gfcr.models.Layout(AbstractMesh((1, 2, 2), gfcr.models.MESH_AXES)),
        empty=lambda: Kv(np.zeros((10, 6)), [Holders(np.zeros((14, 4)))]),
    )
    assert dataclasses.astuple(Counters.of(hlo, core)) == (1, 2, 2, 1, 1, ["float32"], 1, 1, 11)


@pytest.mark.slow
def test_the_step_lowers_for_a_tpu_with_the_ragged_kernel():
    program, inputs = step_for(Target("tpu", jax.devices()[:1], 32 * 2**30))
    chip = AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=chip)):
        text = program.step.trace(*inputs).lower(lowering_platforms=("tpu",)).as_text()
    assert 'kernel_name = "ragged_paged_attention' in text


@pytest.mark.full
@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_experts_and_recurrent_layers_lower(platform):
    program, inputs = step_for(Target(platform, jax.devices()[:1], 32 * 2**30), layers=2, is_hybrid=True)
    chip = AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=chip)):
        text = program.step.trace(*inputs).lower(lowering_platforms=(platform,)).as_text()
    assert "triangular_solve" in text


@pytest.mark.slow
def test_a_float32_step_asks_for_full_precision_in_every_product():
    program, inputs = step_for(
        Target("rocm", jax.devices()[:1]), "grpo", dtype="float32", learner__kl_weight=0.1
    )
    text = program.step.trace(*inputs).lower(lowering_platforms=("rocm",)).as_text()
    assert {"HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line} == {True}


@pytest.mark.full
@gpu_compiler.needs_gpu_compiler
@pytest.mark.parametrize(("count", "pipeline"), [(1, "grpo"), (8, "april")])
def test_on_h100s_a_pass_has_no_open_loop_and_nothing_copies_the_pool(count, pipeline):
    found = gpu_compiler.run_with_gpu_compiler(facts, "cuda", count, pipeline)
    assert found["all passes found"]
    assert (found["open_loops"], found["copies anywhere"]) == (0, [])
    if count > 1:
        assert_shards_keep_to_themselves(found)
        assert found["gathered_as"] == ["bfloat16"]


@pytest.mark.full
@gpu_compiler.needs_gpu_compiler
def test_on_h100s_nothing_copies_the_recurrent_states():
    found = gpu_compiler.run_with_gpu_compiler(facts, "cuda", 8, "april", {"layers": 2, "is_hybrid": True})
    assert_shards_keep_to_themselves(found)


@pytest.mark.full
@gpu_compiler.needs_gpu_compiler
def test_on_h100s_long_blockwise_microbatches_compile_and_gather_each_layer_in_bfloat16():
    keys = {"layers": 2, "learner__attention": "blockwise", "mesh__rules": {"compute_embed": "fsdp"}}
    keys |= {"learner__microbatch_tokens": 2560, "mesh__learner_tensor": TENSOR}
    found = gpu_compiler.run_with_gpu_compiler(facts, "cuda", 8, "grpo", keys)
    assert (found["gathered_as"], found["head_reductions"]) == (["bfloat16"], 0)
    assert found["microbatch_gathers"] > 0


@pytest.mark.full
def test_on_eight_cpus_a_pass_has_no_collective_across_data_or_of_logits():
    program = "import json, tests.engine.test_compiled as t; print(json.dumps(t.facts('cpu', 8, 'april')))"
    env = os.environ | {
        "JAX_NUM_CPU_DEVICES": "8",
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
    }
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert_shards_keep_to_themselves(found)
