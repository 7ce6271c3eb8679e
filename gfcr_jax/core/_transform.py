"""`Transform`, the one protocol, and `chain`, under which it is closed."""

import dataclasses
import functools
import itertools
import operator
import typing
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from gfcr_jax.core._call import Call
from gfcr_jax.core._context import Context
from gfcr_jax.core._host import Host
from gfcr_jax.core._pool import Pool
from gfcr_jax.core._results import checked_apply, checked_columns, checked_needs, first_state, unchanged_form
from gfcr_jax.core._spec import Needs, Spec
from gfcr_jax.core._statistics import Metrics
from gfcr_jax.errors import UserError, require, require_function

Phase = Literal["select", "prepare", "generate", "score", "reopen", "reuse", "drop", "advantage"]
PHASES: tuple[Phase, ...] = typing.get_args(Phase)
_ARGUMENTS = {
    "init": ("spec",),
    "apply": ("state", "pool", "context"),
    "observe": ("state", "pool", "context"),
    "end_step": ("state", "context"),
    "needs": ("spec",),
    "columns": ("spec",),
    "check": ("host",),
}
_OPTIONAL_ARGUMENTS = {"draft": ("pool", "row", "member"), "measure": ("pool", "context")}


Drafter = Callable[[Pool, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verifier:
    """Declares that a transform decides what is correct, so that evaluation judges as training does."""

    transform: "Transform | None" = None
    """What evaluation runs. By default it is the transform that declares this."""
    check: Callable[[Host], None] = lambda host: None
    """Like `Transform.check`, for an evaluation set."""
    final_answer: Callable[[str], Hashable | None] | None = None
    """Maps a completion to its answer, or None, for majority votes."""
    num_tasks: int = 1
    """How many kinds of task it judges, if any. `final_answer` is for the first."""
    weights: tuple[float, ...] = ()
    """Of its reward functions."""
    submit: Callable[[Pool, jax.Array, Context], Pool] | None = None
    """`submit(pool, rows, context)` may start host work on the running groups `rows[R]`, whose rollouts have
    all ended, while others decode. It changes only columns. It may be offered a group often, or never."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transform:
    """One pure edit of the pool, with its own state.

    >>> def apply(state, pool, context):
    ...     return state, pool.replace(reward=pool.reward - 0.001 * pool.length), {}
    >>> length_penalty = Transform(name="length_penalty", apply=apply)
    """

    name: str
    """Its state, metrics and random stream go by this name."""
    phase: Phase | None = None
    """When it runs. Without one, it takes the phase of the part before it: it selects at the chain's start,
    and acts on finished groups anywhere after the generator."""
    init: Callable[[Spec], Any] = lambda spec: ()
    """Returns its state, a pytree of arrays."""
    apply: Callable[[Any, Pool, Context], tuple[Any, Pool, Metrics]] = lambda state, pool, _: (
        state,
        pool,
        {},
    )
    """Runs once a round, in chain order. Returns its state, the pool and metrics."""
    observe: Callable[[Any, Pool, Context], Any] = lambda state, pool, context: state
    """Runs at a round's end, to learn from `pool.closed`. Returns its state."""
    end_step: Callable[[Any, Context], Any] = lambda state, context: state
    """Runs once a step, after the last round. Returns its state."""
    needs: Callable[[Spec], Needs] = lambda spec: Needs()
    """The sizes that it asks of the pool."""
    columns: Callable[[Spec], Mapping[str, ArrayLike]] = lambda spec: {}
    """What it adds to `Pool.columns`: each column's value for one newly admitted row."""
    check: Callable[[Host], None] = lambda host: None
    """Looks at the data before anything compiles, and raises `UserError` if it cannot work with it."""
    in_evaluation: bool = False
    """Whether evaluation runs it too, from its initial state, as it must if it decides where an answer ends.
    Only for the generate phase."""
    rank: int | None = None
    """For a generate-phase transform that sends ended rollouts back to decode. These run before the rest of
    the phase, lowest rank first: `plan_first` is 0, `interact` 1, `reflect` 2 and the forks 3."""
    draft: Drafter | None = None
    """`draft(pool, row[S], member[S])` guesses `[S, n]` next tokens for the rollouts in the sampler's slots,
    with -1 for no guess. A guess is kept only if the sampler draws it anyway. A chain has at most one."""
    tools: Sequence[Any] = ()
    """Schemas of tools that every prompt must show."""
    verifier: Verifier | None = None
    """Set by the transform that decides what is correct, as `filter.reward` does. A chain has at most one."""
    models: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    """Frozen models that it reads as `context.models[name]`. Each is a Hugging Face name or folder, a run's
    workdir, or a `Decoder`. A language model must have the policy's vocabulary."""
    measure: Callable[[Pool, Context], tuple[Pool, Metrics]] | None = None
    """Runs in a run's evaluations, on a pool of held-out prompts that have one empty rollout each. Returns
    the pool and metrics, which are logged as `eval/NAME/...`."""
    stands_alone: bool = False
    """Whether it makes every admitted group ready, so that its chain needs no generator or advantage."""
    parts: tuple["Transform", ...] | None = None
    """Set by `chain`: the transforms inside, flat."""
    made_by: Call | None = dataclasses.field(default=None, compare=False, repr=False)
    """Set by `recorded`: the function that made it, and its arguments."""

    def __post_init__(self) -> None:
        if self.phase is not None and self.phase not in PHASES:
            raise UserError(f"Transform {self.name!r} has the phase {self.phase!r}. Use one of {PHASES}.")
        for hook, arguments in _ARGUMENTS.items():
            require_function(getattr(self, hook), f"{self.name}.{hook}", arguments)
        for hook, arguments in _OPTIONAL_ARGUMENTS.items():
            if getattr(self, hook) is not None:
                require_function(getattr(self, hook), f"{self.name}.{hook}", arguments)
        require(
            self.rank is None or self.phase == "generate",
            f"Transform {self.name!r} has a rank, which orders the generate phase. Give it phase='generate'.",
        )
        require(
            not self.in_evaluation or self.phase == "generate",
            f"Transform {self.name!r} has in_evaluation=True, but evaluation runs only the generate phase. "
            "Give it phase='generate', or leave in_evaluation out.",
        )


def chain(*transforms: Transform) -> Transform:
    """Joins transforms, and other chains, into one. Its state is a dict of theirs, by name.

    Raises:
        UserError: If two parts share a name, or their phases are out of order.
    """
    for transform in transforms:
        if not isinstance(transform, Transform):
            hint = " Call it first, with brackets." if callable(transform) else ""
            if hasattr(transform, "chain"):
                hint = " Pass its .chain, or extend it with its .add(transform)."
            raise UserError(
                f"chain takes transforms, one an argument, not a {type(transform).__name__}.{hint}"
            )
    parts = tuple(part for each in transforms for part in ((each,) if each.parts is None else each.parts))
    _check_names(parts)
    _check_order(parts)

    def apply(state: dict[str, Any], pool: Pool, context: Context) -> tuple[Any, Pool, Metrics]:
        state, metrics = dict(state), {}
        for part in parts:
            state[part.name], pool, reported = _apply_part(part, state[part.name], pool, context)
            metrics.update(reported)
        return state, pool, metrics

    def update_states(hook: str, state: dict[str, Any], *args: Any) -> dict[str, Any]:
        *rest, context = args
        state = dict(state)
        for part in parts:
            new = getattr(part, hook)(state[part.name], *rest, _own(context, part, hook))
            state[part.name] = unchanged_form(new, state[part.name], f"{part.name}.{hook}")
        return state

    def columns(spec: Spec) -> dict[str, ArrayLike]:
        owners: dict[str, str] = {}
        blanks: dict[str, ArrayLike] = {}
        for part in parts:
            for name, blank in checked_columns(part.columns(spec), f"{part.name}.columns").items():
                require(
                    owners.setdefault(name, part.name) == part.name,
                    f"{owners[name]!r} and {part.name!r} both add the column {name!r} to the pool. Keep one.",
                )
                blanks[name] = blank
        return blanks

    def needs(spec: Spec) -> Needs:
        asked = (checked_needs(part.needs(spec), f"{part.name}.needs") for part in parts)
        return functools.reduce(operator.or_, asked, Needs())

    def check(host: Host) -> None:
        for part in parts:
            part.check(host)

    models: dict[str, Any] = {}
    for name, source in (item for part in parts for item in (part.models or {}).items()):
        require(name not in models, f"Two of the chain's transforms have a model named {name!r}. Rename one.")
        models[name] = source

    drafter, judge = _only_one(parts, "draft"), _only_one(parts, "verifier")
    verifier = judge and judge.verifier
    return Transform(
        name="+".join(part.name for part in parts),
        init=lambda spec: {part.name: first_state(part.init(spec), f"{part.name}.init") for part in parts},
        apply=apply,
        observe=functools.partial(update_states, "observe"),
        end_step=functools.partial(update_states, "end_step"),
        needs=needs,
        columns=columns,
        check=check,
        draft=drafter.draft if drafter else None,
        tools=tuple(tool for part in parts for tool in part.tools),
        verifier=dataclasses.replace(verifier, transform=verifier.transform or judge) if verifier else None,
        models=models or None,
        stands_alone=any(part.stands_alone for part in parts),
        parts=parts,
    )


def _only_one(parts: tuple[Transform, ...], field: str) -> Transform | None:
    """The part that declares `field`, if any does."""
    declaring = [part for part in parts if getattr(part, field) is not None]
    names = " and ".join(repr(part.name) for part in declaring)
    require(
        len(declaring) < 2, f"The chain's {names} each have a {field}, and it can use only one. Keep one."
    )
    return declaring[0] if declaring else None


def _check_names(parts: tuple[Transform, ...]) -> None:
    names = [part.name for part in parts]
    for name in names:
        if names.count(name) > 1:
            raise UserError(
                f"The chain has two transforms named {name!r}, and state goes by name. Remove one, or "
                "rename it with dataclasses.replace(transform, name=...). Several reward functions go in "
                "one list: filter.reward([f, g])."
            )


def _check_order(parts: tuple[Transform, ...]) -> None:
    declared = [(part, PHASES.index(part.phase)) for part in parts if part.phase]
    for (first, earlier), (second, later) in itertools.pairwise(declared):
        if later < earlier:
            raise UserError(
                f"In the chain, {second.name!r} ({second.phase}) comes after {first.name!r} ({first.phase}). "
                f"Phases run in the order {', '.join(PHASES)}: move {second.name!r} before {first.name!r}."
            )


def _apply_part(part: Transform, state: Any, pool: Pool, context: Context) -> tuple[Any, Pool, Metrics]:
    result = part.apply(state, pool, _own(context, part, "apply"))
    new_state, new_pool, reported = checked_apply(result, state, pool, f"{part.name}.apply")
    metrics = {f"{part.name}/{name}": value for name, value in reported.items()}
    if new_pool.group_status is not pool.group_status:
        metrics[f"groups/dropped/{part.name}"] = new_pool.discarded.sum() - pool.discarded.sum()
    return new_state, new_pool, metrics


def _own(context: Context, part: Transform, hook: str) -> Context:
    return context.fold_in(zlib.crc32(f"{part.name}.{hook}".encode()))
