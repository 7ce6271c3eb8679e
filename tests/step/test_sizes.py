"""The learner's layout, microbatches and rematerialisation default from the model and the memory."""

import dataclasses
import types

import numpy as np
import optax
import pytest
from flax import nnx

from gfcr_jax import UserError, models
from gfcr_jax.cli._config_file import loaded_config
from gfcr_jax.core import Needs
from gfcr_jax.step import Settings, Setup, Target
from tests.support import PLAIN_SAMPLING, finished_pool, make_spec, table, tiny_model

GIB = 2**30
NO_KV = types.SimpleNamespace(kv_bytes=0, rule=PLAIN_SAMPLING)


def forward_for(spec, **settings):
    config = dataclasses.replace(tiny_model().config, max_positions=2**16)
    return Setup(Settings(**settings), config, Target.planned("cpu", 1))._forward(spec, NO_KV)


def forward_of_7b(devices, gib, *, adapters=0, beside_driver=False, kept_kv=0, **settings):
    with loaded_config("qwen25_math_7b_greso") as config:
        target = dataclasses.replace(Target.planned("cuda", devices), memory=gib * GIB)
        setup = Setup(
            Settings(max_prompt_tokens=1024, max_new_tokens=3072, **settings),
            config.check.model,
            target,
            adapters=adapters,
            beside_driver=beside_driver,
        )
    spec = make_spec(groups=256, size=8, tokens=3072, prompt_tokens=1024)
    core = types.SimpleNamespace(**vars(NO_KV) | {"kv_bytes": kept_kv * GIB})
    return setup._forward(dataclasses.replace(spec, needs=Needs(keep_kv=True)), core)


@pytest.mark.parametrize(
    ("prompt", "limit", "given", "expected"),
    [
        (100, 256, None, [512]),
        (512, 256, None, [512, 768]),
        (48, 4096, None, [512, 2048, 4144]),
        (2000, 256, None, [512, 3024]),  # the whole group
        (2000, 4096, None, [512, 2048, 7104]),  # half the prompt more
        (2000, 256, 2300, [2300]),
    ],
)
def test_a_long_limit_or_prompt_adds_larger_microbatches(prompt, limit, given, expected):
    spec = make_spec(groups=8, size=4, tokens=limit, prompt_tokens=prompt)
    assert [form.tokens for form in forward_for(spec, microbatch_tokens=given).forms] == expected


def test_a_long_prompt_is_packed_once_wherever_its_group_stands():
    spec, prompts = make_spec(groups=3, size=4, tokens=256, prompt_tokens=2000), [[1] * 16, [2] * 2000, [3]]
    pool = finished_pool(spec, lengths=[[100], [256], [100]])
    plan = forward_for(spec).plan(pool, table(prompts), pool.token_mask)
    microbatch = np.asarray(plan.microbatch)[np.argsort(plan.rollout)].reshape(3, 4)
    assert microbatch[:, 0].tolist() == microbatch[:, -1].tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("devices", "gib", "settings", "mesh", "gathers"),
    [
        (8, 60, {}, (1, 8, 1), True),  # 14 GiB of bfloat16 weights are under a quarter of that
        (32, 31, {}, (1, 16, 2), True),
        (32, 12, {}, (1, 8, 4), False),
        (8, 60, {"kept_kv": 17}, (1, 8, 1), False),
        (4, 60, {"kept_kv": 11}, (1, 2, 2), False),  # 28 GiB of state leave little room
        (8, 60, {"mesh_rules": {"embed": None}, "adapters": 1}, (1, 2, 4), True),
        (8, 60, {"mesh_rules": {"tokens": "data"}}, (1, 2, 4), True),
        (8, 60, {"mesh_learner_tensor": 4}, (1, 2, 4), True),
        (8, 60, {"mesh_rules": {"compute_embed": "fsdp"}}, (1, 8, 1), False),
        (24, 60, {"mesh_fsdp": 6, "mesh_tensor": 4}, (1, 6, 4), True),  # no fsdp axis divides the weights
    ],
)
def test_the_learner_cuts_the_weights_no_more_ways_than_memory_needs(devices, gib, settings, mesh, gathers):
    forward = forward_of_7b(devices, gib, **settings)
    assert (tuple(forward.layout.sizes.values()), forward.gather) == (mesh, gathers)


def test_the_learners_tensor_axis_must_divide_the_samplers():
    with pytest.raises(UserError, match=r"mesh.learner_tensor \(3\) must divide mesh.tensor \(4\)"):
        forward_of_7b(8, 60, mesh_learner_tensor=3)


def test_less_memory_shrinks_microbatches_then_rematerialises_the_long_ones_then_all():
    roomy, tight, tighter, tightest = (forward_of_7b(1, gib, adapters=1) for gib in (140, 60, 28, 22))
    assert roomy.usual_tokens == 16_384 > tight.usual_tokens > 4096 > tighter.usual_tokens
    assert not any(form.remat for form in roomy.forms + tight.forms)
    assert [form.remat for form in tighter.forms] == [False, False, True]
    assert tightest.forms[-1].remat and tightest.usual_tokens > tighter.usual_tokens


@pytest.mark.parametrize(("remat", "gib"), [(True, 140), (False, 22)])
def test_the_users_choice_of_remat_holds(remat, gib):
    assert {form.remat for form in forward_of_7b(1, gib, adapters=1, remat=remat).forms} == {remat}


def test_asking_for_remat_does_not_spend_what_it_saves_on_larger_microbatches():
    assert (
        forward_of_7b(1, 60, adapters=1, remat=True).usual_tokens
        == forward_of_7b(1, 60, adapters=1).usual_tokens
    )


@pytest.mark.parametrize("more", [{"adapters": 2 * 10**8}, {"beside_driver": True}, {"kept_kv": 4}])
def test_adapters_a_driver_and_kept_kv_take_room_from_microbatches(more):
    assert (
        forward_of_7b(1, 60, **{"adapters": 1} | more).usual_tokens
        < forward_of_7b(1, 60, adapters=1).usual_tokens
    )


def test_with_no_room_at_all_microbatches_are_neither_tiny_nor_wider_than_a_rollout():
    assert [form.tokens for form in forward_of_7b(1, 60).forms] == [512, 2048, 4096]


def test_adapters_are_counted_as_add_lora_makes_them():
    adapted = models.add_lora(tiny_model(), rank=3, alpha=1.0)
    assert optax.tree.size(nnx.state(adapted, nnx.LoRAParam)) == adapted.config.adapter_count(3)
