"""The learning rate that an update really applies, and the check that a schedule lasts as long as its run."""

import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from gfcr_jax.core import Mean
from gfcr_jax.errors import require
from gfcr_jax.step import AppliedRate
from gfcr_jax.training._method import build_algorithm, rate_share, warm_up

_log = logging.getLogger("gfcr_jax")
_NEGLIGIBLE = 1e-4  # of a schedule's peak
_IDLE_SHARE = 0.05  # of a run's updates, which may come after its schedule has ended
_MOST_UPDATES = 2**17  # that the check follows
_LOOK_AHEAD = 1024  # updates past the run's end, to tell a pause from the end
_STAND_IN_WEIGHTS = {"kernel": np.zeros((2, 2), np.float32)}


def applied_rate(settings: ConfigDict, updates: int = 0) -> AppliedRate:
    """Reads the rate, warm-up included, from states of `build_optimizer(settings, updates)`."""
    configured = _configured_schedule(settings)

    def read(opt_state: Any) -> Mean | None:
        _, state, _ = opt_state
        update = updates_taken(opt_state) - 1
        schedules = _find(state, optax.ScaleByScheduleState)
        injected = [
            each.hyperparams["learning_rate"]
            for each in _find(state, optax.InjectStatefulHyperparamsState)
            if "learning_rate" in each.hyperparams
        ]
        if len(injected) == 1 and not schedules:
            rate = injected[0]
        elif configured and not injected:
            rate = configured(schedules[0].count - 1 if schedules else update)
        else:
            return None
        for plateau in _find(state, optax.contrib.ReduceLROnPlateauState):
            rate *= plateau.scale
        # While gradients only accumulate, no rate is applied.
        moved = jnp.array([each.mini_step == 0 for each in _find(state, optax.MultiStepsState)]).all()
        return Mean.of(rate * rate_share(settings, updates)(update), where=moved)

    return read


def updates_taken(opt_state: Any) -> jax.Array:
    """[] The warm-up's count, which every optimiser has."""
    return opt_state[-1].count


def check_schedule(
    config: ConfigDict, per_step: int, *, step: int = 0, updates: int = 0, is_extended: bool = False
) -> None:
    """Refuses a run that would idle once its learning rate has decayed to nothing.

    Args:
        config: The run.
        per_step: The updates in a step.
        step: The steps that a resumed run has taken.
        updates: The updates that its optimiser has taken. A minibatch with no gradient takes none.
        is_extended: Whether `config.steps` has just changed. At least one of the new steps must then learn.
    """
    steps_left = _least_steps(config) - step
    if steps_left <= 0:
        return
    total = updates + steps_left * per_step
    planned = config.steps * per_step
    require(
        config.optimizer.schedule == "constant" or total - planned <= _IDLE_SHARE * total,
        f"optimizer.schedule reaches 0 after {planned} updates ({config.steps} steps of {per_step}), but the "
        f"run has taken {updates} and would go on to {total}. Put learner.minibatches and num_iterations "
        "back, or give an optax schedule as the learning rate.",
    )
    followed = min(total, _MOST_UPDATES) + _LOOK_AHEAD
    rates = _relative_rates(config.optimizer, followed)
    _warn_if_warming_up(rates * warm_up(config.optimizer)(np.arange(followed)), total)
    (moving,) = np.nonzero(rates > _NEGLIGIBLE * rates.max())
    if not len(moving) or moving[-1] >= followed - _LOOK_AHEAD:  # a rate that is always 0 was chosen
        return
    end = int(moving[-1]) + 1
    idle = total - max(end, updates)
    allowed = 0 if is_extended and end <= updates else max(_IDLE_SHARE * total, per_step)
    so_far = f"{updates} so far, then " if step else ""
    require(
        idle <= allowed,
        f"The learning rate's schedule runs out after about {end} updates, but the run takes {total} "
        f"({so_far}{steps_left} steps of {per_step}), so the last {idle} would learn nothing. A schedule "
        f"counts updates, not steps: make it {total} long, give it an end value above 0, or lower "
        f"{length_key(config)}.",
    )


def length_key(config: Any) -> str:
    """The key that sets the run's length."""
    return "config.epochs" if config["epochs"] else "config.steps"


def _least_steps(config: ConfigDict) -> int:
    """`config.steps`, or fewer if full batches of the longest rollouts would spend the token budget first."""
    step_tokens = config.batch.groups * config.batch.group_size * config.sampling.max_new_tokens
    return min(config.steps, math.ceil((config.token_budget or 2**62) / step_tokens))


def _warn_if_warming_up(rates: ArrayLike, total: int) -> None:
    """It does not refuse, since a short trial of a long run's config is sound, and can be resumed."""
    during, after = np.split(np.asarray(rates), [total])
    if len(after) and 0 < during.max() <= during[-1] < after.max() and jax.process_index() == 0:
        _log.warning(
            "The learning rate is still warming up after the run's %d updates, at %.0f%% of a later one. "
            "Shorten the warm-up, or raise config.steps (or epochs).",
            total,
            100 * during[-1] / after.max(),
        )


def _relative_rates(settings: ConfigDict, count: int) -> np.ndarray:
    """[count] The first updates' rates before warm-up, up to a factor. A hidden schedule gives 1 or 0."""
    algorithm, configured = build_algorithm(settings), _configured_schedule(settings)
    try:
        state = jax.eval_shape(algorithm.init, _STAND_IN_WEIGHTS)
        injected = [each.hyperparams_states for each in _find(state, optax.InjectStatefulHyperparamsState)]
        has_schedule = any(injected) or _find(state, optax.ScaleByScheduleState)
        if has_schedule and (configured is None or _find(state, optax.MultiStepsState)):
            # The schedule is hidden in the optimiser, or counts at another pace. Only a trial shows it.
            return np.asarray(_trial(algorithm, count), np.float32)
    except Exception as error:  # it may need the real weights; the learner reports any other fault
        _log.debug("Cannot try the optimiser on stand-in weights: %r", error)
    if not callable(settings.learning_rate):
        return np.ones(count)
    return np.abs(jax.jit(jax.vmap(settings.learning_rate))(np.arange(count, dtype=np.int32)))


def _trial(algorithm: optax.GradientTransformationExtraArgs, count: int) -> jax.Array:
    """[count] Whether each update moves stand-in weights, under a steady gradient and a falling loss."""
    gradients = optax.tree.ones_like(_STAND_IN_WEIGHTS)

    def update(state: Any, loss: jax.Array) -> tuple[Any, jax.Array]:
        moves, state = algorithm.update(gradients, state, _STAND_IN_WEIGHTS, value=loss)
        return state, (moves["kernel"] != 0).any()

    return jax.lax.scan(update, algorithm.init(_STAND_IN_WEIGHTS), jnp.geomspace(1e15, 1, count))[1]


def _configured_schedule(settings: ConfigDict) -> optax.Schedule | None:
    """`optimizer.learning_rate` as a schedule, if that is the rate that the algorithm applies.

    A finished optimiser ignores it, and a user's function may scale it or build a schedule from it. So the
    algorithm is traced with a schedule that counts its calls, on which any arithmetic fails.
    """
    calls: list[None] = []

    def counting(count: jax.Array) -> float:
        calls.append(None)
        return 1.0

    try:
        algorithm = build_algorithm(ConfigDict({"algorithm": settings.algorithm, "learning_rate": counting}))
        state = jax.eval_shape(algorithm.init, _STAND_IN_WEIGHTS)
        jax.eval_shape(algorithm.update, _STAND_IN_WEIGHTS, state, _STAND_IN_WEIGHTS, value=1.0)
    except Exception:
        return None
    if len(calls) < max(len(_find(state, optax.ScaleByScheduleState)), 1):
        return None
    rate = settings.learning_rate
    return rate if callable(rate) else optax.constant_schedule(rate)


def _find(state: Any, kind: type) -> list[Any]:
    """The parts of an optimiser's state that are of this kind, outermost first."""
    found = []

    def visit(node: Any) -> bool:
        if isinstance(node, kind):
            found.append(node)
        return False

    jax.tree.leaves(state, is_leaf=visit)
    return found
