"""JetStream's `Driver`, made safe to run inside another program, and the requests that it carries."""

import functools
import logging
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from gfcr_jax.engine import Engine, Request, import_jetstream, unpack

orchestrator = import_jetstream("core.orchestrator")

# The original calls `jax.tree_map`, which JAX has removed, to delete a prefix. Ours holds no KV.
orchestrator.delete_pytree = lambda prefix: None
# The original kills the process on any exception, and one of its threads can keep Python from exiting.
orchestrator.JetThread = functools.partial(threading.Thread, daemon=True)
# It logs every step through `logging.info`, which also gives a bare root logger a handler.
orchestrator.logging = logging.getLogger("jetstream")
orchestrator.logging.setLevel(logging.WARNING)

_DRAINED = "At this point we must have some requests inserted into the slots."
_NO_CHANNEL = types.SimpleNamespace(close=lambda: None)


class Tokens(NamedTuple):
    """What one step gave a sequence. While it waits for a slot or for pages, that is nothing."""

    ids: list[int]
    logprobs: list[float]
    kv_version: int = 0  # the oldest policy version in the KV that they were drawn over


def host_request(
    seed: np.ndarray,
    temperature: float,
    *,
    generated: int,
    budget: int,
    serial: int,
    parent: int = -1,
    matched: np.ndarray | None = None,
) -> Request:
    """A `Request` of NumPy values, which go to the device with the call that uses them."""
    counts = {"generated": generated, "budget": budget, "serial": serial, "parent": parent}
    fields = {name: np.int32(count) for name, count in counts.items()}
    return Request(seed=seed, temperature=np.float32(temperature), matched=matched, **fields)


Listener = Callable[["Sequence", Tokens, bool], None]
"""Called in a Driver thread after each step, with whether the sequence ended or was aborted."""


class Sequence(orchestrator.ActiveRequest):  # type: ignore[name-defined]
    """One request to the Driver.

    Args:
        tokens: The prompt, and the response so far.
        request: Its seed, temperature and budget, from `host_request`.
        listener: Receives the tokens.
        place: Which of the engine's sequences it is, so that it finds its group's pages and its own earlier
            ones. By default it is the slot that the Driver chooses.
    """

    def __init__(self, tokens: np.ndarray, request: Request, listener: Listener, place: int | None = None):
        # The engine decides where a sequence ends, so the Driver's own limit only serves to abort.
        super().__init__(np.iinfo(np.int32).max, _NO_CHANNEL, is_client_side_tokenization=True)
        self.tokens, self.request, self.listener, self.place = tokens, request, listener, place
        self.budget = int(request.budget)  # read before every step, so it may be changed while decoding

    def abort(self) -> None:
        """Ends it at the Driver's next step, which frees its slot."""
        self.max_tokens, self.budget = -1, 0

    def enqueue_samples(self, generated_samples: list[Any]) -> None:
        columns, ended = generated_samples[0].token_ids, bool(self.complete[0])
        if columns:
            drawn = unpack(np.array(columns, np.int32))
            kept = drawn.tokens >= 0
            tokens = Tokens(drawn.tokens[kept].tolist(), drawn.logprobs[kept].tolist(), int(drawn.kv_version))
            self.listener(self, tokens, ended)
        elif ended:
            self.listener(self, Tokens([], []), ended)

    __eq__, __hash__ = object.__eq__, object.__hash__  # the base is a dataclass, which compares arrays


class Driver(orchestrator.Driver):  # type: ignore[name-defined]
    """Runs one engine, from construction until `stop`.

    Args:
        engine: A `DriverEngine` that has its weights.
        on_error: Called in the failing thread once `error` is set. The Driver does no more work after that.
    """

    def __init__(self, engine: Engine, on_error: Callable[[], None]):
        self.error: BaseException | None = None
        self._on_error = on_error
        weights = [engine.load_params()]
        super().__init__([engine], [engine], weights, weights, interleaved_mode=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def raise_if_failed(self) -> None:
        """Raises, in the caller, what a Driver thread raised."""
        if self.error is not None:
            raise self.error

    def _process_prefill_content(self, request: Sequence, *unused: Any) -> tuple[Sequence, int]:
        # The original adds a BOS, cuts long prompts, and has no place for a seed.
        return request, len(request.tokens)

    def _prefill_thread(self, idx: int) -> None:
        self._guard(super()._prefill_thread, idx)

    def _transfer_thread(self, idx: int) -> None:
        self._guard(super()._transfer_thread, idx)

    def _generate_thread(self, idx: int) -> None:
        self._guard(self._generate_through_drains, idx)

    def _detokenize_thread(self, idx: int) -> None:
        self._guard(super()._detokenize_thread, idx)

    def _generate_through_drains(self, idx: int) -> None:
        """Restarts JetStream's loop, which fails an assertion if the last slot frees as it looks for work.

        No slot is in use then, and the engine keeps its pages, so a restart loses nothing.
        """
        while self.live:
            try:
                super()._generate_thread(idx)
            except AssertionError as error:
                if error.args != (_DRAINED,):
                    raise

    def _guard(self, loop: Callable[[int], None], idx: int) -> None:
        try:
            loop(idx)
        except BaseException as error:
            error.add_note(f"Raised in the thread {threading.current_thread().name} of JetStream's Driver.")
            self.error = self.error or error
            self._on_error()
