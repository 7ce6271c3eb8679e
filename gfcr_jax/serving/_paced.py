"""A Driver that decodes one step at a time, when told to.

Left alone, the Driver runs several steps ahead of whoever reads its tokens. Which rollouts finish first,
and which weights sampled a token, would then depend on the timing of threads. This one waits in its
engine between steps, so a pause keeps the KV and a weight swap falls exactly between two tokens.
"""

import threading
from collections.abc import Collection

import numpy as np

from gfcr_jax.engine import Request
from gfcr_jax.serving._driver import Driver, Sequence, Tokens
from gfcr_jax.serving._engine import DriverEngine


class PacedDriver(Driver):
    """One thread at a time may use it: `start` sequences, then `begin_step` and `finish_step`."""

    def __init__(self, engine: DriverEngine):
        self.engine = engine
        self._in_slots: set[Sequence] = set()
        self._started = 0
        self._changed = threading.Condition()  # guards the four fields below
        self._step_wanted = self._empty_step_wanted = False
        self._awaited: set[Sequence] = set()
        self._received: list[tuple[Sequence, Tokens, bool]] = []
        engine.may_generate = self._wait_for_turn
        super().__init__(engine, on_error=self._wake)

    def start(self, tokens: np.ndarray, request: Request, place: int) -> Sequence:
        """Hands over a new `Sequence`, which takes part in the next step. Its `place` must be free."""
        sequence = Sequence(tokens, request, self._receive, place)
        self._in_slots.add(sequence)
        self._started += 1
        self.place_request_on_prefill_queue(sequence)
        return sequence

    def begin_step(self) -> None:
        """Lets the engine run a burst. It returns at once, so that several devices work together."""
        with self._changed:
            self._awaited, self._step_wanted = set(self._in_slots), bool(self._in_slots)
            self._changed.notify_all()

    def finish_step(self) -> list[tuple[Sequence, Tokens, bool]]:
        """Waits for each sequence's tokens, and whether it ended."""
        with self._changed:
            self._changed.wait_for(lambda: not self._awaited or self.error is not None)
            received, self._received = self._received, []
        self.raise_if_failed()
        self._in_slots -= {sequence for sequence, _, ended in received if ended}
        return received

    def abort(self, sequences: Collection[Sequence]) -> None:
        """Frees the slots of those of `sequences` that decode here. The model does not run."""
        with self._changed:
            self._awaited = self._in_slots.intersection(sequences)
            for sequence in self._awaited:
                sequence.abort()
            self._empty_step_wanted = bool(self._awaited)
            self._changed.notify_all()
        self.finish_step()

    def stop(self) -> None:
        self.live = False
        self._wake()
        super().stop()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _receive(self, sequence: Sequence, tokens: Tokens, ended: bool) -> None:
        with self._changed:
            self._received.append((sequence, tokens, ended))
            self._awaited.discard(sequence)
            if not self._awaited:
                self._changed.notify_all()

    def _wait_for_turn(self) -> bool:
        """Blocks the generate thread until a step is wanted, and returns whether the model should run.

        The Driver fills and frees slots only between steps, so that takes a step without the model.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._step_wanted or self._empty_step_wanted or not self.live)
            if self._empty_step_wanted or not self.live:
                self._empty_step_wanted = False
                return False
            if self.engine.inserts == self._started:
                self._step_wanted = False
                return True
        prefilled = self._generate_backlogs[0]
        with prefilled.not_empty:
            prefilled.not_empty.wait_for(lambda: prefilled.queue or not self.live)
        return False
