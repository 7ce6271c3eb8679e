"""The decode core as a JetStream `Engine`. Its methods are pure, so they also run inside `jax.jit`.

A JetStream slot is one of the core's sequences. `prefill` only gathers tokens: their KV is computed by
`generate`, in the passes that decode the others, and straight into its pages.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax import models
from gfcr_jax.core import Drafter
from gfcr_jax.engine._burst import burst
from gfcr_jax.engine._compat import import_jetstream
from gfcr_jax.engine._core import DecodeCore
from gfcr_jax.engine._state import DecodeState, Drawn, Requests

engine_api = import_jetstream("engine.engine_api")
tokenizer_pb2 = import_jetstream("engine.tokenizer_pb2")


class Request(struct.PyTreeNode):
    """How to go on with one sequence."""

    seed: Any  # [2] key data
    temperature: Any  # [] 0 is greedy
    generated: Any  # [] response tokens so far
    budget: Any  # [] the sequence ends when `generated` reaches this
    serial: Any  # [] its group's; only members of one group share pages
    parent: Any = -1  # [] the member that it was forked from
    matched: Any = None  # [N] the state of each stop string, if the core has any


class Prefix(struct.PyTreeNode):
    """A sequence that is ready for `insert`, once it has a request."""

    tokens: Any  # [L]
    length: Any  # []
    request: Request | None = None


class Engine(engine_api.Engine):  # type: ignore[name-defined]
    """Its `params` are a `Decoder`, and a prefix carries its `Request`: seed, temperature and budget."""

    def __init__(self, core: DecodeCore, model_name: str = "", *, draft: Drafter | None = None):
        self.core, self.model_name = core, model_name
        self.draft = draft  # what the in-step scheduler asks for guesses

    def prefill(
        self,
        *,
        params: models.Decoder,
        existing_prefix: Prefix | None = None,
        padded_tokens: jax.Array,
        true_length: jax.Array | int,
    ) -> Prefix:
        prefix = existing_prefix or Prefix(jnp.zeros(self.max_prefill_length, jnp.int32), 0)
        tokens = prefix.tokens.at[prefix.length + jnp.arange(len(padded_tokens))].set(
            padded_tokens, mode="drop"
        )
        return prefix.replace(tokens=tokens, length=prefix.length + true_length)

    def insert(self, prefix: Prefix, decode_state: DecodeState, slot: jax.Array | int) -> DecodeState:
        sizes, request, requests = self.core.sizes, prefix.request, decode_state.requests
        assert request is not None and requests is not None
        prompt_length = prefix.length - request.generated
        # Its siblings get its prompt too. If they had another, what they computed from that is then let go.
        group = jnp.arange(sizes.sequences) // sizes.members == slot // sizes.members
        is_stale = (decode_state.serial != request.serial) | (requests.prompt_length != prompt_length)
        in_prompt = group[:, None] & (jnp.arange(sizes.max_length) < prompt_length)
        requests = requests.replace(
            prompt_length=jnp.where(group, prompt_length, requests.prompt_length),
            length=jnp.where(group & is_stale, prompt_length, requests.length),
            running=requests.running & ~(group & is_stale),
        )
        own = {
            "length": prefix.length,
            "end": prompt_length + request.budget,
            "running": True,
            "stopped": False,
        }
        own |= {name: getattr(request, name) for name in ("seed", "temperature", "parent", "matched")}
        edits = {name: getattr(requests, name).at[slot].set(x) for name, x in own.items() if x is not None}
        tokens = jnp.where(in_prompt, prefix.tokens, decode_state.tokens).at[slot].set(prefix.tokens)
        serial = jnp.where(group, request.serial, decode_state.serial)
        return self.core.load(decode_state, tokens, serial, requests.replace(**edits))

    def generate(
        self, params: models.Decoder, decode_state: DecodeState, **options: Any
    ) -> tuple[DecodeState, Any]:
        """One `burst`, which takes the options. A running slot may get several tokens, or none."""
        state, drawn = burst(self.core, params, decode_state, **options)
        assert decode_state.requests is not None and state.requests is not None
        # JetStream has no field for log-probs but forwards every column of the token range, so their float32
        # bits travel there. The Driver frees a slot at the first column that is not valid: a last, empty one
        # is valid only while the sequence goes on, which frees the slot with its last token.
        bits = jax.lax.bitcast_convert_type(drawn.logprobs, jnp.int32)
        values = jnp.column_stack([drawn.tokens, bits, drawn.kv_version, jnp.zeros_like(drawn.kv_version)])
        width = values.shape[1]
        valid = jnp.column_stack([*[decode_state.requests.running] * (width - 1), state.requests.running])
        generated = state.requests.length - state.requests.prompt_length
        return state, engine_api.ResultTokens(
            data=jnp.column_stack([values, valid, generated]),
            tokens_idx=(0, width),
            valid_idx=(width, 2 * width),
            length_idx=(2 * width, 2 * width + 1),
            samples_per_slot=1,
        )

    def init_decode_state(self) -> DecodeState:
        core, state = self.core, self.core.empty()
        requests = Requests.idle(core.sizes.sequences, core.stop.blank if core.stop else None)
        return core.load(state, state.tokens, state.serial, requests)

    def load_params(self) -> models.Decoder:
        return jax.tree.map(lambda weight: weight.astype(self.core.dtype), models.load(self.model_name))

    def get_tokenizer(self) -> Any:
        return tokenizer_pb2.TokenizerParameters(path=self.model_name)

    def get_prefix_destination_sharding(self) -> jax.sharding.Sharding:
        return jax.sharding.NamedSharding(self.mesh, jax.sharding.PartitionSpec())

    @property
    def max_concurrent_decodes(self) -> int:
        return self.core.sizes.sequences

    @property
    def samples_per_slot(self) -> int:
        return 1

    @property
    def max_prefill_length(self) -> int:
        return self.core.sizes.max_length

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self.core.layout.mesh or jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))

    @property
    def colocated_cpus(self) -> None:
        return None


def unpack(columns: Any) -> Drawn:
    """The token range of a `ResultTokens`, for all slots or for one, with or without its last column."""
    count = (columns.shape[-1] - 1) // 2
    logprobs = columns[..., count : 2 * count].view(np.float32)
    return Drawn(tokens=columns[..., :count], logprobs=logprobs, kv_version=columns[..., 2 * count])
