"""The engine as the Driver's threads call it: jitted, on one device, with weights that can be swapped."""

import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.engine import DecodeCore, DecodeState, Engine, Prefix, Routing, Usage, engine_api
from gfcr_jax.models import Decoder
from gfcr_jax.serving._driver import Sequence


class DriverEngine(Engine):
    """A `Sequence` stands for both the tokens and the prefix of JetStream's interface.

    The Driver reads its weights and makes its decode state only once, so both are held here. Other threads
    may change them, and `options`, only while the Driver rests.
    """

    def __init__(self, core: DecodeCore, model_name: str, device: jax.Device):
        super().__init__(core, model_name)
        self.device, self.inserts = device, 0
        self.may_generate: Callable[[], bool] = lambda: True
        """Asked before each step, and may block. After False the step is empty: the model does not run."""
        self.options: dict[str, Any] = {}
        """For `Engine.generate`, as NumPy values."""

        # Flat, because flattening a model for every step is slow.
        self._weights: list[jax.Array] = []
        self._structure: Any = None
        self._prepare = jax.jit(core.prepared)
        self._insert = jax.jit(super().insert, donate_argnums=1)
        self._generate = jax.jit(self._step, donate_argnums=1)
        here = jax.sharding.SingleDeviceSharding(device)
        self._state: DecodeState = jax.jit(super().init_decode_state, out_shardings=here)()
        self._occupants: list[Sequence | None] = [None] * self.max_concurrent_decodes  # by place
        self._places = np.zeros(self.max_concurrent_decodes, np.int32)  # by slot
        lengths = np.zeros((self.max_concurrent_decodes, 1), np.int32)
        self._empty_step = engine_api.ResultTokens(lengths, (0, 0), (0, 0), (0, 1), samples_per_slot=1)

    def set_weights(self, model: Decoder | None) -> None:
        """Samples every later token with `model`, which is on the device. None lets go of the last one."""
        self._weights, self._structure = jax.tree.flatten(model and self._prepare(model))

    def drop_kv(self) -> None:
        """Makes every sequence that is inserted from now on start from no KV."""
        self._edit(serial=np.full(self.max_concurrent_decodes, -1, np.int32))

    @property
    def routing(self) -> Routing | None:
        """The experts that its sequences have used. Set it to have them recorded."""
        return self._state.routing

    @routing.setter
    def routing(self, routing: Routing) -> None:
        self._edit(routing=jax.tree.map(jnp.copy, routing))  # a copy, since each step donates it

    def take_usage(self) -> Usage:
        """The work done since the last time."""
        usage = jax.tree.map(np.array, self._state.usage)
        self._edit(usage=jax.tree.map(np.zeros_like, usage))
        return usage

    def prefill(
        self, *, params: Any, existing_prefix: Prefix | None = None, padded_tokens: Any, true_length: Any
    ) -> Any:
        return padded_tokens

    def insert(self, prefix: Any, decode_state: Any, slot: Any) -> Any:
        sequence: Sequence = prefix
        place, length = slot if sequence.place is None else sequence.place, len(sequence.tokens)
        tokens = np.pad(sequence.tokens, (0, self.max_prefill_length - length)).astype(np.int32)
        self._state = self._insert(
            Prefix(tokens, np.int32(length), sequence.request), self._state, np.int32(place)
        )
        self._occupants[place], self._places[slot] = sequence, place
        self.inserts += 1

    def generate(self, params: Any, decode_state: Any, **options: Any) -> tuple[Any, Any]:
        if not self.may_generate():
            return None, self._empty_step
        budgets = np.array([0 if each is None else each.budget for each in self._occupants], np.int32)
        self._state, result = self._generate(
            self._weights, self._state, budgets, self._places.copy(), self.options
        )
        return None, result

    def init_decode_state(self) -> Any:
        return None

    def load_params(self) -> Any:
        return None

    def build_tokenizer(self, metadata: Any) -> Any:
        # The Driver reads only `stop_tokens`, and drops those from its output. EOS must be trained, so none.
        return types.SimpleNamespace(stop_tokens=frozenset())

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return jax.sharding.Mesh(np.array([self.device]), ("data",))

    def _edit(self, **fields: Any) -> None:
        self._state = self._state.replace(**jax.device_put(fields, self.device))

    def _step(
        self,
        weights: list[jax.Array],
        state: DecodeState,
        budgets: jax.Array,
        places: jax.Array,
        options: Any,
    ) -> tuple[DecodeState, Any]:
        requests = state.requests
        assert requests is not None
        end = requests.prompt_length + budgets  # an aborted sequence has a budget of 0
        requests = requests.replace(end=end, running=requests.running & (requests.length < end))
        model = self._structure.unflatten(weights)
        state, result = super().generate(model, state.replace(requests=requests), **options)
        return state, result.replace(data=result.data[places])
