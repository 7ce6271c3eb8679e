"""The scheduler that runs on the host: it hands a pool's rollouts to one Driver a device.

The engine chooses which of them decode, as it does for `InStepScheduler`, so both sample the same tokens.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from gfcr_jax.core import Origin, Pool, PromptTable, Status, is_written_or_shared, where_rows
from gfcr_jax.engine import Engine, Routing, Usage, rollout_seeds, turn_start
from gfcr_jax.models import Decoder
from gfcr_jax.serving._driver import Sequence, Tokens, host_request
from gfcr_jax.serving._engine import DriverEngine
from gfcr_jax.serving._paced import PacedDriver

_WRITTEN = ("tokens", "behaviour_logprobs", "version", "origin", "length", "status", "budget", "kv_version")
_READ = ("group_status", "prompt_id", "serial", "temperature", "id", "parent", "own_prompt", "failed")
_NEVER = 2**30
_Work = collections.Counter[int]  # running rollouts, by row


@dataclasses.dataclass(eq=False, kw_only=True)
class _Running:
    """A rollout that the pool shows as running."""

    id: int
    row: int
    place: int  # among the engine's sequences
    serial: int
    parent: int
    prompt: np.ndarray  # [prompt length]
    seed: np.ndarray  # [2]
    temperature: float
    budget: int
    version: int  # of its newest sampled token, or -1
    kv_version: int
    in_pool: np.ndarray  # [length] the response as the pool has it
    turn_start: int  # where the model's open turn starts in it
    # The tokens since then, each with its log-prob and version.
    fresh: list[tuple[int, float, int]] = dataclasses.field(default_factory=list)
    status: int = Status.RUNNING
    sequence: Sequence | None = None  # once a Driver has it

    @property
    def response(self) -> np.ndarray:
        return np.concatenate([self.in_pool, np.array([token for token, _, _ in self.fresh], np.int32)])


class DriverScheduler:
    """`Context.decode` through JetStream's Driver. Call `swap` and `set_stream` first, and `close` last.

    The groups and the engine's slots are divided among `devices`, which all run each burst together. No
    prompts are admitted during an update. Tokens decoded ahead enter the pool in the next round, so a resumed
    run samples them again.
    """

    def __init__(
        self,
        engine: Engine,
        devices: list[jax.Device],
        pause_every: int = 0,
        is_interrupted: Callable[[], bool] = bool,
    ):
        self._is_interrupted = is_interrupted
        self.devices, self.version, self._pause_every = devices, -1, pause_every
        self._eos_ids, self._stop, self._sizes = engine.core.eos_ids, engine.core.stop, engine.core.sizes
        self._rollouts: dict[tuple[int, int], _Running] = {}  # by row and member, oldest first
        self._decoding: dict[Sequence, _Running] = {}
        self._steps = 0
        self._serials: np.ndarray | None = None  # [R] of the groups whose routing the engines have
        shares = map(len, np.array_split(np.arange(engine.core.sizes.slots), len(devices)))
        engines = [
            DriverEngine(engine.core.on_one_device(slots), engine.model_name, device)
            for slots, device in zip(shares, devices, strict=True)
        ]
        self.drivers = [PacedDriver(each) for each in engines]

    def set_stream(self, prompts: PromptTable, key: jax.Array) -> None:
        """Sets the prompts and the sampling key, and forgets every rollout."""
        self._prompts, self._key = jax.device_get(prompts), key
        self._images = [jax.device_put(self._prompts.images, device) for device in self.devices]
        self.drop_kv()
        self._rollouts, self._serials = {}, None

    def swap(self, model_on: Callable[[jax.Device], Decoder], version: int) -> None:
        """Samples every later token with `model_on(device)`, whose arrays nobody else may donate."""
        for driver in self.drivers:
            driver.engine.set_weights(None)  # or the device would hold the model twice
            driver.engine.set_weights(model_on(driver.engine.device))
        self.version = version

    def drop_kv(self) -> None:
        """Lets go of every page. The rollouts keep their tokens, and resume by prefill."""
        self._abort(self._decoding.values())
        for driver in self.drivers:
            driver.engine.drop_kv()

    def __call__(
        self, pool: Pool, *, until_groups: jax.Array | int | None = None, refill_at: int | None = None
    ) -> Pool:
        # A transform may call this under `disable_jit`, which makes its loops run in Python.
        with jax.disable_jit(False):
            table = self._take_in(pool)
            running = int(table.running.sum())
            enough = running if until_groups is None else int(until_groups)
            pause_at = self._steps + (self._pause_every or _NEVER)

            def stopped() -> bool:
                return self._lacks_an_image() or self._is_interrupted()

            def is_enough(left: _Work) -> bool:
                finished, idle = running - len(left), self._sizes.has_idle_slots(left.total())
                return (
                    finished >= enough
                    or (refill_at is not None and finished >= refill_at and idle)
                    or stopped()
                )

            if not table.failed:
                self._decode(is_enough, pause_at, longest_first=until_groups is None)
            self._write_out(table)
            columns = {name: getattr(table, name) for name in _WRITTEN}
            if stopped():
                columns["failed"] = np.array(True)
            shardings = {name: getattr(pool, name).sharding for name in columns}
            return self._with_routing(pool.replace(**jax.device_put(columns, shardings)), table)

    @contextlib.contextmanager
    def running_ahead(self, pool: Pool) -> Iterator[None]:
        """Decodes in the background, for at least one step. The tokens reach the pool in the next call."""
        self._take_in(pool)
        halt, steps = threading.Event(), self._steps
        with concurrent.futures.ThreadPoolExecutor(1, "run-ahead") as executor:
            work = executor.submit(
                self._decode, lambda _: halt.is_set() and self._steps > steps, _NEVER, False
            )
            try:
                yield
            finally:
                halt.set()
        work.result()

    def take_usage(self) -> Usage:
        """The work done since the last time."""
        usage = jax.tree.map(
            lambda *counts: sum(counts), *(each.engine.take_usage() for each in self.drivers)
        )
        steps, self._steps = self._steps, 0
        return usage.replace(steps=np.int32(steps))

    def close(self) -> None:
        """Ends every thread."""
        for driver in self.drivers:
            driver.stop()

    def _take_in(self, pool: Pool) -> Pool:
        """Follows what transforms did since the last call. Returns the pool with its columns on the host."""
        columns, seeds = jax.device_get(
            (
                {name: getattr(pool, name) for name in _READ + _WRITTEN},
                rollout_seeds(self._key, pool.id.ravel()),
            )
        )
        table: Any = pool.replace(**jax.tree.map(np.array, columns))
        np.minimum(table.budget, table.tokens.shape[-1], out=table.budget)
        self._end_at_stop_strings(table)
        decodable = table.running[:, None] & (table.status == Status.RUNNING)
        spent = decodable & (table.length >= table.budget)
        np.putmask(table.status, spent, Status.TRUNCATED)

        previous, self._rollouts = self._rollouts, {}
        for row, member in sorted(
            np.argwhere(decodable & ~spent).tolist(), key=lambda at: table.serial[at[0]]
        ):
            place = row, member
            if place in previous and _is_unedited(previous[place], table, place, self._prompt(table, row)):
                rollout = previous.pop(place)
                rollout.budget = int(table.budget[place])
                if rollout.sequence is not None:
                    rollout.sequence.budget = rollout.budget
            else:
                written = slice(table.length[place])
                sampled = table.origin[place][written] == Origin.SAMPLED
                rollout = _Running(
                    id=int(table.id[place]),
                    row=row,
                    place=(index := row * table.id.shape[1] + member),
                    serial=int(table.serial[row]),
                    parent=int(table.parent[place]),
                    prompt=self._prompt(table, row),
                    seed=seeds[index],
                    temperature=float(table.temperature[row]),
                    budget=int(table.budget[place]),
                    version=int(table.version[place][written][sampled].max(initial=-1)),
                    kv_version=int(table.kv_version[place]),
                    in_pool=np.array(table.tokens[place][written]),
                    turn_start=int(turn_start(table.origin[place], table.length[place])),
                )
            self._rollouts[place] = rollout
        self._abort(previous.values())
        self._hand_out_routing(Routing.of(pool), table.serial)
        return table

    def _hand_out_routing(self, routing: Routing | None, serials: np.ndarray) -> None:
        """Only that of new groups, since for the others an engine may have decoded ahead of the pool."""
        is_new: Any = np.ones(len(serials), bool) if self._serials is None else serials != self._serials
        self._serials = serials
        if routing is None or not is_new.any():
            return
        for engine in (driver.engine for driver in self.drivers):
            here = jax.device_put(routing, engine.device)
            engine.routing = where_rows(is_new, here, engine.routing or here)

    def _with_routing(self, pool: Pool, table: Any) -> Pool:
        if (routing := Routing.of(pool)) is None:
            return pool
        shardings = jax.tree.map(lambda column: column.sharding, routing)
        for index, driver in enumerate(self.drivers):
            rows = table.running & (table.serial % len(self.drivers) == index)
            routing = where_rows(rows, jax.device_put(driver.engine.routing, shardings), routing)
        return jax.device_put(routing, shardings).into(pool)

    def _lacks_an_image(self) -> bool:
        return self._prompts.images is not None and bool(self._prompts.images.host.cache.errors)

    def _end_at_stop_strings(self, table: Any) -> None:
        """Does what `read_turns` does in the step."""
        if self._stop is None:
            return
        for row, member in np.argwhere(table.running[:, None] & (table.status == Status.RUNNING)):
            origin, length = table.origin[row, member], table.length[row, member]
            turn = table.tokens[row, member, turn_start(origin, length) : length]
            if self._stop.read_on_host(turn)[1] and is_written_or_shared(origin[length - 1]):
                table.status[row, member] = Status.STOPPED

    def _read_turn(self, rollout: _Running) -> tuple[np.ndarray | None, bool]:
        """Its `Request.matched`, and whether its last token completes a stop string."""
        if self._stop is None:
            return None, False
        return self._stop.read_on_host(rollout.response[rollout.turn_start :])

    def _prompt(self, table: Any, row: int) -> np.ndarray:
        if table.own_prompt is not None and table.own_prompt.length[row]:
            return table.own_prompt.tokens[row, : table.own_prompt.length[row]]
        start, end = self._prompts.offsets[table.prompt_id[row] :][:2]
        return self._prompts.tokens[start:end]

    def _write_out(self, table: Pool) -> None:
        columns: dict[str, np.ndarray] = {name: getattr(table, name) for name in _WRITTEN}
        for place, rollout in self._rollouts.items():
            if not rollout.fresh:
                continue
            length = len(rollout.in_pool) + len(rollout.fresh)
            new = *place, slice(len(rollout.in_pool), length)
            fresh = zip(*rollout.fresh, strict=True)
            columns["tokens"][new], columns["behaviour_logprobs"][new], columns["version"][new] = fresh
            columns["origin"][new] = Origin.SAMPLED
            columns["length"][place], columns["status"][place] = length, rollout.status
            columns["kv_version"][place] = rollout.kv_version
            rollout.in_pool, rollout.fresh = columns["tokens"][place][:length].copy(), []
        self._rollouts = {at: each for at, each in self._rollouts.items() if each.status == Status.RUNNING}

    def _decode(self, is_enough: Callable[[_Work], bool], pause_at: int, longest_first: bool) -> None:
        """Runs bursts until no work is left, pass `pause_at` is reached, or `is_enough(the work left)`."""
        running = [each for each in self._rollouts.values() if each.status == Status.RUNNING]
        unfinished = collections.Counter(each.row for each in running)
        while unfinished and self._steps < pause_at and not is_enough(unfinished):
            for rollout in running:
                if rollout.sequence is None and rollout.status == Status.RUNNING:
                    self._start(rollout)
            for driver, images in zip(self.drivers, self._images, strict=True):
                driver.engine.options = {
                    "images": images,
                    "version": np.int32(self.version),
                    "max_passes": np.int32(pause_at - self._steps),
                    "longest_first": np.bool_(longest_first),
                }
                driver.begin_step()
            received = [each for driver in self.drivers for each in driver.finish_step()]
            if self._lacks_an_image():  # nothing is kept that may have been computed without it
                for sequence in (each for each, _, ended in received if ended):
                    self._decoding.pop(sequence).sequence = None
                self.drop_kv()
                self._serials = None  # so that the engines get the pool's routing again
                return
            self._steps += max(len(tokens.ids) for _, tokens, _ in received)
            for sequence, tokens, ended in received:
                self._record(self._decoding[sequence], tokens, ended)
            unfinished -= collections.Counter(
                self._decoding.pop(each).row for each, _, ended in received if ended
            )

    def _start(self, rollout: _Running) -> None:
        request = host_request(
            rollout.seed,
            rollout.temperature,
            generated=len(rollout.response),
            budget=rollout.budget,
            serial=rollout.serial,
            parent=rollout.parent,
            matched=self._read_turn(rollout)[0],
        )
        driver = self.drivers[rollout.serial % len(self.drivers)]
        rollout.sequence = driver.start(
            np.concatenate([rollout.prompt, rollout.response]), request, rollout.place
        )
        self._decoding[rollout.sequence] = rollout

    def _record(self, rollout: _Running, tokens: Tokens, ended: bool) -> None:
        if not tokens.ids:
            return
        # A rollout that was prefilled again may already have tokens of these weights, sampled over older KV.
        has_current = rollout.version == self.version
        rollout.kv_version = min(tokens.kv_version, rollout.kv_version) if has_current else tokens.kv_version
        rollout.version = self.version
        rollout.fresh += [(*each, self.version) for each in zip(tokens.ids, tokens.logprobs, strict=True)]
        if ended:
            stopped = tokens.ids[-1] in self._eos_ids or self._read_turn(rollout)[1]
            rollout.status, rollout.sequence = Status.STOPPED if stopped else Status.TRUNCATED, None

    def _abort(self, rollouts: Iterable[_Running]) -> None:
        sequences = [each.sequence for each in rollouts if each.sequence is not None]
        for driver in self.drivers:
            driver.abort(sequences)
        for sequence in sequences:
            self._decoding.pop(sequence).sequence = None


def _is_unedited(rollout: _Running, table: Pool, place: tuple[int, int], prompt: np.ndarray) -> bool:
    # Tokens decoded ahead under another budget may have passed the new one, or stopped short of it.
    return (
        rollout.id == table.id[place]
        and rollout.temperature == float(table.temperature[place[0]])
        and np.array_equal(rollout.prompt, prompt)
        and np.array_equal(rollout.in_pool, table.tokens[place][: table.length[place]])
        and not (rollout.fresh and rollout.budget != table.budget[place])
    )
