"""The decode core: the static settings of a sampler, and the state that they imply."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gfcr_jax.attention import PagedKernel, choose_paged_kernel, paged_kernel
from gfcr_jax.engine._passes import PassRunner, page_axes
from gfcr_jax.engine._recurrent import DeltaState, state_axes
from gfcr_jax.engine._sampling import SamplingRule
from gfcr_jax.engine._sizes import Pass, Sizes
from gfcr_jax.engine._state import NO_PAGE, DecodeState, Requests
from gfcr_jax.engine._stop.automaton import StopStrings
from gfcr_jax.engine._usage import Usage
from gfcr_jax.models import ONE_DEVICE, Decoder, DecoderConfig, Layout, for_cpu_decoding

_LEAST_HOLDERS = 2  # one is for copying a state that the oldest sequence shares


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeCore:
    """The static settings of a sampler. `load` says what to decode, and each `burst` decodes some of it."""

    config: DecoderConfig
    dtype: DTypeLike
    sizes: Sizes
    eos_ids: tuple[int, ...]
    rule: SamplingRule
    platform: str = "cpu"
    attention: str = "auto"
    """Or one of `gfcr_jax.attention.PAGED_KERNELS`."""
    layout: Layout = ONE_DEVICE
    stop: StopStrings | None = None

    @functools.cached_property
    def kernel(self) -> PagedKernel:
        ways = self.layout.ways("heads")
        heads: dict[str, Any] = {
            "heads": self.config.num_heads // ways,
            "kv_heads": self.config.num_kv_heads // ways,
        }
        heads |= {"head_size": self.config.head_size, "dtype": self.dtype}
        name = choose_paged_kernel(self.platform, **heads) if self.attention == "auto" else self.attention
        return paged_kernel(name, page_size=self.sizes.tuning.page_size, **heads)

    @property
    def page_bytes(self) -> int:
        """What one page takes on a device, in all layers."""
        config, positions = self.config, self.sizes.tuning.page_size
        width = config.num_kv_heads // self.layout.ways("heads") * config.head_size
        return 2 * len(config.attention_layers) * positions * width * jnp.dtype(self.dtype).itemsize

    @property
    def holder_bytes(self) -> int:
        """What one sequence's recurrent state takes on a device, in all layers."""
        if (delta := self.config.delta) is None:
            return 0
        tail = (delta.conv_width - 1) * delta.channels * jnp.dtype(self.dtype).itemsize
        return (
            len(delta.layers)
            * (4 * delta.matrix_size + tail)
            // self.layout.ways(state_axes(self.layout, delta)[1])
        )

    @property
    def kv_bytes(self) -> int:
        """What the pages and the recurrent states take on a device."""
        return self.sizes.pages * self.page_bytes + self.sizes.holders * self.holder_bytes

    @property
    def least_bytes(self) -> int:
        """With these, one sequence at a time reaches its full length."""
        return self.sizes.least_pages * self.page_bytes + _LEAST_HOLDERS * self.holder_bytes

    def within(self, kv_bytes: int) -> "DecodeCore":
        """These settings with at most so many bytes of KV on a device, or else the least that works."""
        sizes = dataclasses.replace(self.sizes, page_limit=None, holder_limit=None)
        if self.holder_bytes:  # which get half, and whatever the pages could never use
            room = max(kv_bytes // 2, kv_bytes - sizes.pages * self.page_bytes)
            room = min(room, kv_bytes - sizes.least_pages * self.page_bytes)
            sizes = dataclasses.replace(sizes, holder_limit=max(room // self.holder_bytes, _LEAST_HOLDERS))
        limit = max((kv_bytes - sizes.holders * self.holder_bytes) // self.page_bytes, sizes.least_pages)
        return dataclasses.replace(self, sizes=dataclasses.replace(sizes, page_limit=limit))

    def on_one_device(self, slots: int) -> "DecodeCore":
        """These settings with no mesh, and as much room for pages as each device had."""
        sizes = dataclasses.replace(self.sizes, slots=slots, shards=1)
        alone = dataclasses.replace(self, sizes=sizes, layout=ONE_DEVICE)
        if sizes.page_limit is None:
            return alone
        return alone.within(sizes.page_limit * self.page_bytes + self.sizes.holders * self.holder_bytes)

    def prepared(self, model: Decoder) -> Decoder:
        """Inside `jax.jit`, the model in the form that decodes fastest. Call it once for a set of weights."""
        if self.platform == "cpu" and self.layout.mesh is None:
            return for_cpu_decoding(model)
        # From another layout, XLA would reach this one in a single step only by making each weight whole.
        return self.layout.constrain_weights(self.layout.constrain_weights(model), compute=True)

    def pass_runner(self, form: Pass) -> PassRunner:
        return PassRunner(
            form=form,
            sizes=self.sizes,
            kernel=self.kernel,
            layout=self.layout,
            config=self.config,
            eos_ids=self.eos_ids,
            rule=self.rule,
            stop=self.stop,
        )

    def empty(self, *, scratch: bool = False) -> DecodeState:
        """A state that holds no KV. The pages of a `scratch` one may be left as the memory was found."""
        config, sizes, zeros = self.config, self.sizes, jnp.zeros(self.sizes.sequences, jnp.int32)
        state = DecodeState(
            pages=tuple(
                self.kernel.empty(sizes.shards * sizes.pages, self.config.num_kv_heads, scratch=scratch)
                for _ in config.attention_layers
            ),
            table=jnp.full((sizes.sequences, sizes.table_width), NO_PAGE, jnp.int32),
            computed=zeros,
            version=zeros,
            tokens=jnp.zeros((sizes.sequences, sizes.max_length), jnp.int32),
            serial=zeros - 1,
            usage=Usage.zeros(),
        )
        if delta := config.delta:
            recurrent = (
                DeltaState.zeros(delta, sizes.shards * sizes.holders, self.dtype) for _ in delta.layers
            )
            state = state.replace(recurrent=tuple(recurrent), holder=zeros + NO_PAGE)
        if config.num_experts:
            load = jnp.zeros((config.num_layers, config.num_experts), jnp.int32)
            state = state.replace(usage=state.usage.replace(expert_load=load))
        return self.place(state)

    def place(self, state: DecodeState) -> DecodeState:
        """Inside `jax.jit`, puts the state where it belongs on the mesh. Only the KV is sharded."""
        pages = self.layout.constrain(state.pages, *page_axes(self.kernel))
        recurrent, delta = state.recurrent, self.config.delta
        if delta:
            recurrent = self.layout.constrain(recurrent, *state_axes(self.layout, delta))
        rest = self.layout.constrain(state.replace(pages=None, recurrent=()))
        return rest.replace(pages=pages, recurrent=recurrent)

    def load(
        self, state: DecodeState, tokens: jax.Array, serial: jax.Array, requests: Requests
    ) -> DecodeState:
        """Sets every sequence's `tokens[Q, L]` and group. KV is kept as far as both are what they were."""
        sizes, inputs = self.sizes, jnp.maximum(requests.length - 1, 0)
        same_group = (serial == state.serial) & (serial != -1)
        computed = same_group * jnp.minimum(state.computed, _in_common(tokens, state.tokens, inputs))
        if state.recurrent:  # which cannot be cut back
            computed *= computed == state.computed
        if sizes.reuse_kv:
            places = jnp.arange(sizes.sequences)
            parent = places - places % sizes.members + jnp.maximum(requests.parent, 0)
            limit = jnp.where(requests.parent >= 0, jnp.minimum(inputs, requests.length[parent]), 0)
            requests = requests.replace(inherited=_in_common(tokens, tokens[parent], limit))
        is_new = ((serial != state.serial) & (serial != -1))[:: sizes.members]
        usage = state.usage.add(new_prompt_tokens=is_new * (requests.prompt_length[:: sizes.members] - 1))
        return state.replace(tokens=tokens, serial=serial, computed=computed, requests=requests, usage=usage)


def _in_common(tokens: jax.Array, others: jax.Array, limit: jax.Array) -> jax.Array:
    """[Q] How many leading tokens agree, up to `limit`."""
    first_difference = jnp.where(tokens != others, jnp.arange(tokens.shape[1]), tokens.shape[1]).min(axis=1)
    return jnp.minimum(first_difference, limit)
