"""Estimates of what the update holds on a device, from which its sizes default."""

import dataclasses

from gfcr_jax.models import DecoderConfig, Layout

_USABLE = 0.9  # the rest is for what these estimates leave out, and for gaps between buffers
_LOGIT_BYTES = 12  # a float32 logit, its softmax and their gradient
_LOGITS_SHARE, _GATHERED_SHARE = 1 / 16, 1 / 4
# A CPU has no stated limit, and its memory may differ between the hosts of one run.
_GATHERED_IF_UNKNOWN = 4 * 2**30
_LEAST_ROOM_IF_UNKNOWN = 0.85 * 2**30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on each device. They never depend on what is free now, so a resumed run gets the same sizes."""

    model: DecoderConfig
    layout: Layout
    itemsize: int
    frozen: bool
    """Whether only adapters learn."""
    has_reference: bool
    limit: int | None

    @property
    def state(self) -> int:
        """The stored weights and, under Adam, their gradients and two moments."""
        each = self.itemsize if self.frozen else 16 + self.itemsize * self.has_reference
        return self._weights * each // self.layout.ways("embed")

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

    def room(self, *, gather: bool, kv: int) -> int:
        """What is left for activations, beside so many bytes of `kv`."""
        if not self.limit:
            return int(max(_LEAST_ROOM_IF_UNKNOWN, 0.4 * self.state))
        model, shards = self.model, self.layout.ways("embed")
        # The embedding and the head are always whole, and each device sums a whole gradient of them.
        ends = model.vocab_size * model.hidden_size * (2 - model.tie_embeddings) // self.layout.ways("vocab")
        copy = self.gathered if gather else self.gathered // shards + ends * self.itemsize
        held = self.state + kv + (copy * (shards > 1) if self.frozen else copy + 4 * ends)
        return max(int((_USABLE - _LOGITS_SHARE) * self.limit) - held, 0)

    def token(self, *, remat: bool) -> int:
        """The activations of one token."""
        model = self.model
        inner = 2 * (model.num_heads + model.num_kv_heads) * model.head_size + 2 * model.mlp_size
        matmuls = inner // self.layout.ways("mlp") + model.hidden_size * (1 + model.family.output_norms)
        kept = self.itemsize * model.num_layers * (model.hidden_size + matmuls * (not remat))
        # The layer being differentiated has its own results again, and their gradients, partly in float32.
        return kept + 8 * matmuls + 24 * model.hidden_size

    @property
    def _weights(self) -> int:
        return self.model.weight_count // self.layout.ways("mlp")
