"""Estimates of what the update holds on a device, from which its sizes default."""

import dataclasses

from gfcr_jax.models import CHUNK, DecoderConfig, Layout

_USABLE = 0.9  # the rest is for what these estimates leave out, and for gaps between buffers
_LOGIT_BYTES = 12  # a float32 logit, its softmax and their gradient
_LOGITS_SHARE, _GATHERED_SHARE = 1 / 16, 1 / 4
# A CPU has no stated limit, and its memory may differ between the hosts of one run.
_GATHERED_IF_UNKNOWN = 4 * 2**30
_LEAST_ROOM_IF_UNKNOWN = 0.85 * 2**30
_ROOM_OVER_STATE = 0.4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on each device. They never depend on what is free now, so a resumed run gets the same sizes."""

    model: DecoderConfig
    layout: Layout
    itemsize: int
    adapters: int
    has_reference: bool
    limit: int | None
    frozen_weights: int = 0

    @property
    def state(self) -> int:
        """The stored weights and, under Adam, their gradients and two moments."""
        each = self.itemsize if self.adapters else 16 + self.itemsize * self.has_reference
        stored = self._weights * each + self.frozen_weights // self.layout.ways("mlp") * self.itemsize
        tower = self.model.tower.weight_count * self.itemsize if self.model.tower else 0
        return stored // self.layout.ways("embed") + (16 + self.itemsize) * self.adapters + tower

    @property
    def gathered(self) -> int:
        """The weights as the model computes with them."""
        return self._weights * self.itemsize

    @property
    def can_gather(self) -> bool:
        """Whether those are small enough to keep for a whole minibatch."""
        return self.gathered <= (self.limit * _GATHERED_SHARE if self.limit else _GATHERED_IF_UNKNOWN)

    def logits(self, wanted: int) -> int:
        """How many of so many logits there is room to compute at once."""
        return min(wanted, int(self.limit * _LOGITS_SHARE / _LOGIT_BYTES)) if self.limit else wanted

    def tokens(self, *, remat: bool, gather: bool, beside: int) -> int:
        """The largest microbatch that fits `beside` so many other bytes."""
        model, ways = self.model, self.layout.ways("mlp")
        # Padding to whole tiles may double the rows that go to experts.
        rows = 2 * model.active_experts
        mlp = 2 * (model.shared_expert_size + rows * model.mlp_size if rows else model.mlp_size)
        mixer = (
            model.num_heads * (2 + model.family.attention_gate) + 2 * model.num_kv_heads
        ) * model.head_size
        working = 24 * model.hidden_size + 4 * self.itemsize * rows * model.hidden_size
        if delta := model.delta:
            mixer = max(mixer, delta.channels + delta.value_heads * delta.value_size)
            working += (24 * delta.channels + 8 * delta.matrix_size // CHUNK) // ways
        matmuls = (mixer + mlp) // ways + model.hidden_size * (1 + model.family.output_norms)
        kept = self.itemsize * model.num_layers * (model.hidden_size + matmuls * (not remat))
        # The layer being differentiated has its own results again, and their gradients, partly in float32.
        return self._room(gather, beside) // (kept + 8 * matmuls + working)

    def _room(self, gather: bool, beside: int) -> int:
        if not self.limit:
            return int(max(_LEAST_ROOM_IF_UNKNOWN, _ROOM_OVER_STATE * self.state))
        model, shards, held = self.model, self.layout.ways("embed"), self.state + beside
        ends = model.vocab_size * model.hidden_size * (2 - model.tie_embeddings) // self.layout.ways("vocab")
        if shards > 1:
            # The embedding and the head are always whole, and each device sums a whole gradient of them.
            held += self.gathered if gather else self.gathered // shards + ends * self.itemsize
            held += 0 if self.adapters else 4 * ends
        elif self.itemsize < 4 and not self.adapters:  # the weights are cast
            held += self.gathered
        return max(int((_USABLE - _LOGITS_SHARE) * self.limit) - held, 0)

    @property
    def _weights(self) -> int:
        return self.model.weight_count // self.layout.ways("mlp")
