import json
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.cli._config_file import loaded_config
from gfcr_jax.models import _sharding
from gfcr_jax.models._sharding import make_layout
from gfcr_jax.step import _policy
from tests.support import small_config, tiny_model

ROOT = Path(__file__).parents[2]


def compare_with_one_device(shared, *meshes):
    env = os.environ | {
        "JAX_NUM_CPU_DEVICES": "8",
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    command = [sys.executable, "-m", "tests.step.sharded_steps", json.dumps(shared), json.dumps(meshes)]
    result = subprocess.run(
        command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=900, check=False
    )
    assert result.returncode == 0, result.stderr
    rows = list(map(json.loads, result.stdout.splitlines()))
    assert len(rows) == len(meshes)
    for row in rows:
        assert row["same_tokens"]
        assert row["gap"] < 1e-4 * row["size"]
        assert row["traces"] == 1
    return rows


@pytest.mark.slow
def test_invariant_5_gradients_agree_on_a_mesh_with_every_axis():
    (row,) = compare_with_one_device(
        {"pipeline": "april"}, {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}
    )
    assert (row["loaded"], row["kv"], row["pool"]) == (1 / 4, 1 / 8, 1)


@pytest.mark.full
def test_invariant_5_gradients_agree_for_each_kind_of_sharding():
    rows = compare_with_one_device(
        {"pipeline": "april"},
        {"mesh.data": 8},
        {"mesh.fsdp": 8, "mesh.rules": {"groups": "fsdp", "compute_embed": "fsdp"}},
        {"mesh.tensor": 4, "mesh.data": 2, "mesh.learner_tensor": 4},
        {"mesh.tensor": 4, "mesh.learner_tensor": 2},
    )
    held = [(row["loaded"], row["kv"], row["pool"]) for row in rows]
    assert held == [(1, 1 / 8, 1), (1 / 8, 1 / 8, 1 / 8), (1 / 4, 1 / 8, 1), (1 / 8, 1 / 8, 1)]


@pytest.mark.full
def test_gradients_agree_with_a_teacher_a_penalty_an_entropy_bonus_and_a_moving_reference(tmp_path):
    model = gfcr.models.load(quickstart.MODEL)
    gfcr.models.save(jax.tree.map(lambda weight: 0.9 * weight, model), tmp_path, source=quickstart.MODEL)
    shared = {"pipeline": "distill", "teacher": str(tmp_path), "objective": "entropy_bonus"}
    shared |= {"learner.kl_weight": 0.1, "learner.reference_every": 1}
    shared |= {"sampling.repetition_penalty": 1.2, "sampling.min_p": 0.01}
    compare_with_one_device(shared, {"mesh.fsdp": 2, "mesh.tensor": 2, "mesh.learner_tensor": 2})


@pytest.mark.full
def test_gradients_agree_with_lora_kl_minibatches_remat_and_top_k():
    shared = {"pipeline": "cispo", "lora.rank": 2, "learner.kl_weight": 0.1, "learner.remat": True}
    compare_with_one_device(
        shared | {"sampling.top_k": 8}, {"mesh.fsdp": 2, "mesh.tensor": 2, "mesh.learner_tensor": 2}
    )


@pytest.mark.full
def test_gradients_agree_for_a_tree_whose_forks_copy_sharded_kv():
    shared = {"pipeline": "treerpo", "tree.interval": 3, "batch.group_size": 2}
    compare_with_one_device(shared, {"mesh.fsdp": 2, "mesh.tensor": 2})


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("images-qwen3_5_moe", {}),
        # At temperature 1 this one only repeats itself at first, which leaves no gradient to compare.
        ("granitemoe", {"lora.rank": 2, "lora.targets": "experts,q_proj", "sampling.temperature": 4.0}),
        ("phi3", {}),
        ("olmo3", {}),
    ],
)
def test_gradients_agree_for_experts_recurrent_layers_and_images(family, changes, tmp_path):
    shared = {"pipeline": "april", "family": [family, str(tmp_path / "model")]} | changes
    meshes = {"mesh.fsdp": 2, "mesh.tensor": 2, "mesh.learner_tensor": 2}, {"mesh.tensor": 2}
    rows = compare_with_one_device(shared, *meshes)
    assert [row["loaded"] for row in rows] == ([1, 1] if changes else [1 / 4, 1 / 8])


def test_a_frozen_base_reaches_the_devices_already_cast_and_nothing_else_changes(monkeypatch):
    stored, lora = gfcr.models.StoredModel(str(small_config().model)), _policy.Lora(2, 4.0, None)
    _, expected = _policy.load_policy(stored, dtype=jnp.float32, lora=lora)
    fingerprint = stored.fingerprint
    placed = []
    monkeypatch.setattr(_policy, "place", lambda array, _: placed.append(array) or jax.device_put(array))
    policy, params = _policy.load_policy(stored, dtype=jnp.bfloat16, lora=lora)
    base = len(jax.tree.leaves(policy.frozen))
    assert {array.dtype.name for array in placed[:base]} == {"bfloat16"}
    assert stored.fingerprint == fingerprint != ""
    jax.tree.map(np.testing.assert_array_equal, params, expected)

    placed.clear()
    _policy.load_policy(stored, dtype=jnp.bfloat16, lora=None)
    assert {array.dtype.name for array in placed} == {"float32"}


def test_tpu_chips_that_form_no_box_still_make_a_mesh():
    class Chip:
        platform, device_kind, core_on_chip = "tpu", "TPU v5 lite", 0

        def __init__(self, index):
            self.id, self.coords = index, (index % 2, index // 2, 0)

    chips = [Chip(index) for index in range(3)]
    assert list(make_layout(chips, tiny_model().config, {}, {}).mesh.devices.flat) == chips


@pytest.fixture
def shape_for(monkeypatch):
    """The mesh chosen for a pod config's model, with no devices."""
    monkeypatch.setattr(_sharding.mesh_utils, "create_device_mesh", lambda shape, *_, **__: shape)
    monkeypatch.setattr(
        _sharding, "Mesh", lambda grid, axes: types.SimpleNamespace(shape=dict(zip(axes, grid, strict=True)))
    )

    def choose(devices, rules=None, **sizes):
        with loaded_config("qwen25_math_7b_greso") as config:
            return tuple(
                make_layout(range(devices), config.check.model, sizes, rules or {}).mesh.shape.values()
            )

    return choose


@pytest.mark.parametrize(
    ("devices", "sizes", "expected"),
    [
        (1, {}, (1, 1, 1)),
        (8, {}, (1, 2, 4)),
        (24, {}, (3, 2, 4)),
        (8, {"tensor": 1}, (1, 8, 1)),
        (8, {"data": 2, "fsdp": 2}, (2, 2, 2)),
        (64, {"data": 2}, (2, 8, 4)),
    ],
)
def test_unset_axes_are_filled_in(shape_for, devices, sizes, expected):
    assert shape_for(devices, **sizes) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fsdp": 3}, "does not divide the 8 device"),
        ({"data": 1, "fsdp": 2, "tensor": 2}, "does not divide"),
        ({"tensor": 8}, "4 KV heads cannot be cut 8 ways"),
        ({"rules": {"head": "tensor"}}, "The logical axes are"),
        ({"rules": {"heads": "model"}}, "any of data, fsdp, tensor"),
        ({"rules": {"mlp": "fsdp"}}, "twice"),
    ],
)
def test_an_impossible_mesh_is_refused(shape_for, options, message):
    with pytest.raises(gfcr.UserError, match=message):
        shape_for(8, **options)
