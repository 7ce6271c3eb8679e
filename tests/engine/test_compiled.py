"""What the compilers make of the whole step's passes, for hardware that is not here."""

import collections
import json
import math
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import gfcr_jax as gfcr
from gfcr_jax.step import Target
from gfcr_jax.training._check import abstract_step
from tests import gpu_compiler

VOCAB, TENSOR = 50_002, 2
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def step_for(target, pipeline="april", **keys):
    config = gfcr.default_config()
    sizes = {"hidden_size": 256, "mlp_size": 512, "num_layers": 1, "num_heads": 8, "num_kv_heads": 4}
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


def lines_of_passes(text):
    """The instructions of optimised HLO that run in some pass."""
    computations = dict(
        re.findall(r"^(?:ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    )
    loops = [line for line in text.splitlines() if " while(" in line and 'passes/while"' in line]
    due, found = collections.deque(loops), {}
    while due:
        for name in computations.keys() & re.findall(r"%([\w.-]+)", due.pop()) - found.keys():
            found[name] = computations[name]
            due.append(found[name])
    return len(loops), "".join(found.values())


def spans_data_axes(line):
    """Whether a collective joins devices that are not neighbours on the tensor axis, the mesh's last."""
    ids = np.arange(8)
    if reordered := re.search(r"(\[[\d,]+\])T\(([\d,]+)\)", line.partition("replica_groups=")[2][:200]):
        ids = ids.reshape(json.loads(reordered[1])).transpose(json.loads(f"[{reordered[2]}]"))
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        joined = tuple(map(list(sizes).index, re.findall(r"'(\w+)'", mesh[2])))
        return bool(np.ptp(ids.reshape(*sizes.values()) // TENSOR, axis=joined).any())
    if counted := re.search(r"replica_groups=(\[[\d,]+\])<=", line):
        groups = ids.reshape(json.loads(counted[1]))
    else:
        listed = re.search(r"(?:replica_groups|source_target_pairs)=(\{[\d,{}]*\})", line)[1]
        groups = np.array(json.loads(listed.replace("{", "[").replace("}", "]")) or [ids])
    return bool(np.ptp(groups // TENSOR, axis=1).any())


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
    assert spans_data_axes(f"all-reduce(%x), replica_groups={groups}, to_apply=%add") == expected


def facts(platform, count, pipeline):
    devices = gpu_compiler.cards(count) if platform == "cuda" else jax.devices()
    keys = {"mesh__tensor": TENSOR, "sampling__top_k": 20} if count > 1 else {}
    program, inputs = step_for(Target(platform, devices, 80 * 2**30), pipeline, **keys)
    compiled = program.step.lower(*inputs).compile()
    loops, passes = lines_of_passes(text := compiled.as_text())
    collectives = [(found[1], line) for line in passes.splitlines() if (found := _COLLECTIVE.search(line))]
    core = program.sampler.engine.core
    leaf = jax.tree.leaves(jax.eval_shape(core.empty).pages)[0]
    return {
        "forms": (loops, len(core.sizes.passes())),
        "open loops": gpu_compiler.open_loops(passes),
        "copies": gpu_compiler.copies(text, math.prod(leaf.shape) // count),
        "collectives": len(collectives),
        "across data": [line for _, line in collectives if spans_data_axes(line)],
        "widest": max(
            (int(n) for result, _ in collectives for n in re.findall(r"[\[,](\d+)", result)), default=0
        ),
    }


def assert_shards_keep_to_themselves(found):
    assert found["forms"][0] == found["forms"][1]
    assert found["collectives"] > 0
    assert found["across data"] == []
    assert found["widest"] < VOCAB // TENSOR  # so no logits travel


@pytest.mark.slow
def test_the_step_lowers_for_a_tpu_with_the_ragged_kernel():
    program, inputs = step_for(Target("tpu", jax.devices()[:1], 32 * 2**30))
    chip = AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=chip)):
        text = program.step.trace(*inputs).lower(lowering_platforms=("tpu",)).as_text()
    assert 'kernel_name = "ragged_paged_attention' in text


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
    assert found["forms"][0] == found["forms"][1]
    assert (found["open loops"], found["copies"]) == ([], [])
    if count > 1:
        assert_shards_keep_to_themselves(found)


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
    assert found["copies"] == []
