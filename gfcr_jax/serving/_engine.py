"""The engine as the Driver's threads call it: jitted, on one device, with weights that can be swapped."""

import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gfcr_jax.engine import DecodeCore, Engine, Prefix, Slots, engine_api
from gfcr_jax.models import Decoder
from gfcr_jax.serving._driver import Sequence


class Weights:
    """The Driver's `params`. Its threads read `params` only once, so new weights are set in place.

    They are held flat, because flattening a model for every token is slow.
    """

    def __init__(self) -> None:
        self.leaves: list[jax.Array] = []
        self.structure: Any = None

    def set(self, model: Decoder) -> None:
        self.leaves, self.structure = jax.tree.flatten(model)


class DriverEngine(Engine):
    """A `Sequence` stands for both the tokens and the prefix of JetStream's interface."""

    def __init__(self, core: DecodeCore, model_name: str, device: jax.Device):
        super().__init__(core, model_name)
        self.device, self.weights = device, Weights()
        self.may_generate: Callable[[], bool] = lambda: True
        """Asked before each step, and may block. After False the step is empty: the model does not run."""
        self.prefills = self.inserts = 0

        here = jax.sharding.SingleDeviceSharding(device)
        self._empty_slots = jax.jit(self._idle_slots, out_shardings=here)
        self._prefill = jax.jit(self._extend)  # no donation: prefixes that wait for a slot share its input
        self._insert = jax.jit(core.insert, donate_argnums=1)
        self._generate = jax.jit(self._step, donate_argnums=1)
        self._latest: Prefix = jax.jit(core.empty_prefix, out_shardings=here)()
        self._occupants: list[Sequence | None] = [None] * core.num_slots
        lengths = np.zeros((core.num_slots, 1), np.int32)
        self._empty_step = engine_api.ResultTokens(lengths, (0, 0), (0, 0), (0, 1), samples_per_slot=1)

    def prefill(
        self, *, params: Any, existing_prefix: Prefix | None = None, padded_tokens: Any, true_length: Any
    ) -> Any:
        sequence: Sequence = padded_tokens
        prefix = self._latest.replace(length=np.int32(sequence.shared), request=sequence.request)
        if missing := true_length - sequence.shared:
            tokens = np.zeros(self.max_prefill_length, np.int32)
            tokens[:missing] = sequence.tokens[sequence.shared :]
            self._latest = prefix = self._prefill(params.leaves, prefix, tokens, np.int32(missing))
            self.prefills += 1
        sequence.prefix = prefix.replace(length=np.int32(true_length), request=sequence.request)
        return sequence

    def insert(self, prefix: Any, decode_state: Slots, slot: Any) -> Slots:
        sequence: Sequence = prefix
        slots = self._insert(sequence.prefix, decode_state, np.int32(slot))
        sequence.prefix = None  # the Driver keeps the request, and would keep a second copy of its KV
        self._occupants[slot] = sequence
        self.inserts += 1
        return slots

    def generate(self, params: Any, decode_state: Slots) -> tuple[Slots, Any]:
        if not self.may_generate():
            return decode_state, self._empty_step
        budgets = np.array([0 if each is None else each.budget for each in self._occupants], np.int32)
        return self._generate(params.leaves, decode_state, budgets)

    def init_decode_state(self) -> Slots:
        return self._empty_slots()

    def load_params(self) -> Any:
        return self.weights

    def build_tokenizer(self, metadata: Any) -> Any:
        # The Driver reads only `stop_tokens`, and drops those from its output. EOS must be trained, so none.
        return types.SimpleNamespace(stop_tokens=frozenset())

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return jax.sharding.Mesh(np.array([self.device]), ("data",))

    def _idle_slots(self) -> Slots:
        slots, stop = self.core.empty_slots(), self.core.stop
        matched = None if stop is None else np.tile(stop.blank, (self.core.num_slots, 1))
        return slots.replace(request=slots.request.replace(matched=matched))

    def _extend(self, leaves: list[jax.Array], prefix: Prefix, tokens: jax.Array, count: jax.Array) -> Prefix:
        return self.core.prefill(self.weights.structure.unflatten(leaves), prefix, tokens, count)

    def _step(self, leaves: list[jax.Array], slots: Slots, budgets: jax.Array) -> tuple[Slots, Any]:
        # An aborted sequence has a budget of 0. Left active, it would lengthen attention for the others.
        slots = slots.replace(
            active=slots.active & (slots.request.generated < budgets),
            request=slots.request.replace(budget=budgets),
        )
        return super().generate(self.weights.structure.unflatten(leaves), slots)
