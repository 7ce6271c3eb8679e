"""Checks what a transform's hooks return. JAX would report a mistake against the whole loop, with no name."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.core._pool import Pool
from gfcr_jax.core._spec import Needs
from gfcr_jax.core._statistics import Mean, Metrics
from gfcr_jax.errors import UserError, describe, require


def first_state(state: Any, where: str) -> Any:
    """The result of `init`, as arrays."""
    return jax.tree.map_with_path(
        lambda path, leaf: _own_array(leaf, where, f"state{jax.tree_util.keystr(path)}"), state
    )


def checked_needs(needs: Any, where: str) -> Needs:
    require(
        isinstance(needs, Needs),
        f"{where} must return gfcr.Needs(...), such as Needs(members=16), not {describe(needs)}.",
    )
    return needs


def checked_columns(columns: Any, where: str) -> dict[str, jax.Array]:
    require(
        isinstance(columns, Mapping) and all(isinstance(name, str) for name in columns),
        f"{where} must return a dict from each column's name to its value for one group, such as "
        f"{{'tries': 0}}, not {describe(columns)}.",
    )
    return {name: _own_array(blank, where, f"the column {name!r}") for name, blank in columns.items()}


def checked_apply(result: Any, state: Any, pool: Pool, where: str) -> tuple[Any, Pool, Metrics]:
    """The result of `apply`, which was given `state` and `pool`."""
    require(
        isinstance(result, tuple)
        and len(result) == 3
        and isinstance(result[1], Pool)
        and isinstance(result[2], Mapping),
        f"{where} must return (state, pool, metrics), where metrics is a dict, not {describe(result)}. With "
        "no metrics, end it with `return state, pool, {}`.",
    )
    added = sorted(result[1].columns.keys() - pool.columns.keys())
    require(
        not added,
        f"{where} adds {added} to pool.columns. Declare each one, as in "
        "Transform(columns=lambda spec: {name: value for one group}).",
    )
    metrics = {name: _checked_metric(name, value, where) for name, value in result[2].items()}
    return unchanged_form(result[0], state, where), unchanged_form(result[1], pool, where, "pool"), metrics


def unchanged_form(new: Any, old: Any, where: str, what: str = "state") -> Any:
    """`new`, once it is certain that it has the structure, shapes and dtypes of `old`."""
    structure: object = jax.tree.structure(new)
    if structure != jax.tree.structure(old):
        fix = "Return one state, and create all of it in init."
        if what == "pool":
            fix = "Give pool.replace an array for each field, and keep the other columns: pool.columns | new."
        raise UserError(
            f"{where} must return its {what} with the structure that it received, but "
            f"{_difference(new, old, what)}. {fix}"
        )
    for (path, before), after in zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True):
        if _form(after) != _form(before):
            raise UserError(
                f"{where} changed {what}{jax.tree_util.keystr(path)} from {describe(before)} to "
                f"{describe(after)}. Shapes and dtypes are fixed: mask with jnp.where, and cast back."
            )
    return new


def _difference(new: Any, old: Any, what: str) -> str:
    if type(new) is type(old):
        now, before = (
            {what + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)}
            for tree in (new, old)
        )
        changes = [f"lost {path}" for path in sorted(before - now)[:2]]
        changes += [f"added {path}" for path in sorted(now - before)[:2]]
        if changes:
            return " and ".join(changes)
    return f"got {describe(old)} and returned {describe(new)}"


def _form(leaf: Any) -> tuple[tuple[int, ...], Any] | None:
    """The shape and dtype that JAX gives a leaf, or None if it is no array."""
    try:
        return jax.typeof(leaf).shape, jax.typeof(leaf).dtype
    except (TypeError, OverflowError):
        return None


def _own_array(leaf: Any, where: str, what: str) -> jax.Array:
    form = _form(leaf)
    if form is None:
        raise UserError(
            f"{where} gives {describe(leaf)} for {what}, which must be a number or an array, as from "
            "jnp.array. Keep text and other objects in a closure."
        )
    # A weak type would change after one step and recompile; a shared buffer could not be donated twice.
    return jnp.array(leaf, form[1])


def _checked_metric(name: str, value: Any, where: str) -> Any:
    forms = [_form(each) for each in ((value.total, value.count) if isinstance(value, Mean) else (value,))]
    for form in forms:
        if form is None or not jnp.isdtype(form[1], ("bool", "integral", "real floating")):
            raise UserError(
                f"{where} reports {describe(value)} as {name!r}. Each metric must be one number, or "
                "gfcr.Mean.of(values, where=mask)."
            )
        require(form[0] == (), f"{where} reports the array {name!r}. Sum it, or wrap it in Mean.of(...).")
    return value if isinstance(value, Mean) else jnp.asarray(value, jnp.result_type(value, jnp.int32))
