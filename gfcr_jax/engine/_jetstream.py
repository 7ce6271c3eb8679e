"""The decode core as a JetStream `Engine`. Its methods are pure, so they also run inside `jax.jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax import models
from gfcr_jax.core import Drafter
from gfcr_jax.engine._compat import import_jetstream
from gfcr_jax.engine._core import DecodeCore, Prefix, Slots

engine_api = import_jetstream("engine.engine_api")
tokenizer_pb2 = import_jetstream("engine.tokenizer_pb2")

# The columns of `ResultTokens.data`. JetStream has no field for log-probs but forwards every column of the
# token range, so the float32 bits of the log-prob travel there, after the token. Each of those columns
# has a validity column, and the Driver frees a slot at the first invalid one: a third, empty column is
# valid only while the sequence goes on, which frees the slot with its last token and not a step later.
_TOKEN, _LOGPROB, _VALID, _LENGTH = 0, 1, 3, 6


class Engine(engine_api.Engine):  # type: ignore[name-defined]
    """Its `params` are a `Decoder`, and a prefix carries its `Request`: seed, temperature and budget."""

    def __init__(
        self, core: DecodeCore, model_name: str = "", *, reuse_kv: bool = False, draft: Drafter | None = None
    ):
        self.core = core
        self.reuse_kv = reuse_kv  # whether the in-step scheduler tracks what each slot holds
        self.draft = draft  # what it asks for guesses before each pass
        self.model_name = model_name

    def prefill(
        self,
        *,
        params: models.Decoder,
        existing_prefix: Prefix | None = None,
        padded_tokens: jax.Array,
        true_length: jax.Array | int,
    ) -> Prefix:
        prefix = self.core.empty_prefix() if existing_prefix is None else existing_prefix
        return self.core.prefill(params, prefix, padded_tokens, true_length)

    def insert(self, prefix: Prefix, decode_state: Slots, slot: jax.Array | int) -> Slots:
        return self.core.insert(prefix, decode_state, slot)

    def generate(self, params: models.Decoder, decode_state: Slots) -> tuple[Slots, Any]:
        slots, logprobs = self.core.generate(params, decode_state)
        bits = jax.lax.bitcast_convert_type(logprobs, jnp.int32)
        values = slots.last_token, bits, jnp.zeros_like(bits)
        validity = decode_state.active, decode_state.active, slots.active
        return slots, engine_api.ResultTokens(
            data=jnp.stack([*values, *validity, slots.request.generated], axis=1),
            tokens_idx=(_TOKEN, _VALID),
            valid_idx=(_VALID, _LENGTH),
            length_idx=(_LENGTH, _LENGTH + 1),
            samples_per_slot=1,
        )

    def init_decode_state(self) -> Slots:
        return self.core.empty_slots()

    def load_params(self) -> models.Decoder:
        return jax.tree.map(lambda weight: weight.astype(self.core.dtype), models.load(self.model_name))

    def get_tokenizer(self) -> Any:
        return tokenizer_pb2.TokenizerParameters(path=self.model_name)

    def get_prefix_destination_sharding(self) -> jax.sharding.Sharding:
        return jax.sharding.NamedSharding(self.mesh, jax.sharding.PartitionSpec())

    @property
    def max_concurrent_decodes(self) -> int:
        return self.core.num_slots

    @property
    def samples_per_slot(self) -> int:
        return 1

    @property
    def max_prefill_length(self) -> int:
        return self.core.max_length

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self.core.layout.mesh or jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))

    @property
    def colocated_cpus(self) -> None:
        return None


def unpack(result: Any) -> tuple[jax.Array, jax.Array]:
    """A `ResultTokens` as `[S]` tokens and log-probs."""
    return result.data[:, _TOKEN], jax.lax.bitcast_convert_type(result.data[:, _LOGPROB], jnp.float32)


def unpack_sample(columns: list[int]) -> tuple[int, float]:
    """The token and its log-prob, from what the Driver forwards for one slot."""
    return columns[_TOKEN], float(np.int32(columns[_LOGPROB]).view(np.float32))
