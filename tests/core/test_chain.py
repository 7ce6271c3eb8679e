import dataclasses

import jax
import jax.numpy as jnp
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core._phases import select_phases
from tests.support import finished_pool, make_context, make_spec, numbers


def run(*parts):
    whole = gfcr.chain(*parts)
    spec = make_spec(whole)
    return whole.apply(whole.init(spec), finished_pool(spec, [[1, 0, 0, 0]]), make_context(spec))


def drawing(name):
    return gfcr.Transform(
        name=name,
        init=lambda spec: 0.0,
        apply=lambda state, pool, context: (jax.random.uniform(context.key), pool, {"calls": 1}),
    )


def test_chains_nest_flat_and_keep_state_and_metrics_by_name():
    whole = gfcr.chain(gfcr.chain(drawing("a"), drawing("b")), gfcr.chain(), drawing("c"))
    state, _, metrics = run(whole)
    assert isinstance(whole, gfcr.Transform)
    assert [part.name for part in whole.parts] == list(state) == ["a", "b", "c"]
    assert numbers(metrics) == {"a/calls": 1, "b/calls": 1, "c/calls": 1}


def test_a_random_stream_goes_by_name_not_position():
    alone, among = run(drawing("b"))[0], run(drawing("a"), drawing("b"))[0]
    assert alone["b"] == among["b"] != among["a"]


def test_invariant_8_an_impossible_order_is_refused_with_the_fix():
    with pytest.raises(gfcr.UserError, match="move 'grow' before 'drop_flat'"):
        gfcr.chain(gfcr.control.drop_flat(), drawing("between"), gfcr.Transform(name="grow", phase="reopen"))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((drawing("a"), drawing("a")), "two transforms named 'a'"),
        ((gfcr.control.drop_flat,), "Call it first"),
        (([drawing("a")],), "one an argument"),
    ],
)
def test_a_malformed_chain_is_refused(parts, message):
    with pytest.raises(gfcr.UserError, match=message):
        gfcr.chain(*parts)


def test_an_unknown_phase_is_refused():
    with pytest.raises(gfcr.UserError, match="'filter'"):
        gfcr.Transform(name="a", phase="filter")


def test_a_part_without_a_phase_runs_where_it_stands():
    whole = gfcr.chain(
        drawing("a"), gfcr.generate.sync(), drawing("b"), gfcr.control.drop_flat(), drawing("c")
    )
    names = {phase: select_phases(whole, phase).name for phase in ("select", "generate", "score", "drop")}
    assert names == {"select": "a", "generate": "sync", "score": "b", "drop": "drop_flat+c"}


def test_a_chain_takes_the_largest_sizes_and_adds_spare_places():
    reuse = gfcr.replay.reuse_correct()
    spec = make_spec(
        gfcr.chain(
            gfcr.generate.april(oversample=2.5),
            gfcr.Transform(name="grow", needs=lambda spec: gfcr.Needs(members=6, rows=3)),
            reuse,
            dataclasses.replace(reuse, name="again"),
        )
    )
    assert (spec.rows, spec.launch, spec.members, spec.needs.carry_over) == (6, 5, 8, True)


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda s, pool, c: pool, r"mine.apply must return \(state, pool, metrics\)"),
        (lambda s, pool, c: (s, pool.replace(reward=pool.reward[0]), {}), r"mine.apply changed pool.reward"),
        (
            lambda s, pool, c: (s, pool.replace(length=pool.length * 0.5), {}),
            r"changed pool.length from int32",
        ),
        (lambda s, pool, c: ({"new": jnp.zeros(1)}, pool, {}), "state with the structure"),
        (lambda s, pool, c: (s, pool, {"rewards": pool.reward}), "reports the array 'rewards'"),
    ],
)
def test_a_transform_that_breaks_the_protocol_is_named(apply, message):
    with pytest.raises(gfcr.UserError, match=message):
        run(gfcr.Transform(name="mine", apply=apply))


def test_a_recipe_takes_transforms_in_at_their_phases():
    budget = gfcr.Transform(name="budget", phase="generate")
    extra = gfcr.chain(gfcr.control.vade(), budget, gfcr.replay.reuse_correct())
    recipe = gfcr.recipes.dapo(gfcr.default_config()).add(extra).add(drawing("mine"))
    expected = "vade budget sync rewards overlong_penalty mine reuse_correct drop_flat group_advantage"
    assert [part.name for part in recipe.chain.parts] == expected.split()
    with pytest.raises(gfcr.UserError, match=r"not a Recipe. Pass its .chain"):
        gfcr.chain(recipe)
