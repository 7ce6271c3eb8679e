"""The sizes and options of a decoder."""

import dataclasses
from collections.abc import Collection

from gfcr_jax.errors import UserError, require
from gfcr_jax.models._families import FAMILIES, Family
from gfcr_jax.models._rope import Rope, RopeScaling
from gfcr_jax.vision import TowerConfig

# Our name for each size, and its key in config.json.
SIZE_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "max_positions": "max_position_embeddings",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaConfig:
    """The layers that have a Gated DeltaNet in place of attention, and its sizes."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int = 4

    def __post_init__(self) -> None:
        require(self.conv_width > 1, f"linear_conv_kernel_dim must be at least 2, not {self.conv_width}.")
        require(
            self.value_heads % self.key_heads == 0,
            f"linear_num_value_heads ({self.value_heads}) must be a multiple of linear_num_key_heads "
            f"({self.key_heads}).",
        )

    @property
    def channels(self) -> int:
        """A token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def matrix_size(self) -> int:
        """The numbers in a layer's state, for one sequence."""
        return self.value_heads * self.key_size * self.value_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Everything about a `Decoder` but its weights. With only the sizes given, it is a plain Llama."""

    vocab_size: int
    hidden_size: int
    mlp_size: int  # of each expert, if it has any
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    model_type: str = "llama"  # a key of FAMILIES
    tie_embeddings: bool = False
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    # [num_layers]; query i sees key j when 0 <= i - j < window. Left empty, it becomes None for every layer.
    windows: tuple[int | None, ...] = ()
    local_rope_theta: float | None = None  # if set, layers with a window use this base and no scaling
    query_scalar: int | None = None  # scores are divided by its square root; None means head_size
    attention_bias: bool = False  # on all four attention projections
    mlp_bias: bool = False
    rotary_share: float = 1.0  # of each head's features, the first
    unrotated_layers: tuple[int, ...] = ()
    mrope_section: tuple[int, ...] = ()  # the frequencies that follow an image's time, height and width
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None  # if set, it scales the scores in place of `query_scalar`
    residual_multiplier: float = 1.0  # on the outputs of attention and the MLP
    logits_scaling: float = 1.0  # logits are divided by it
    num_experts: int = 0  # in each layer
    active_experts: int = 0  # for each token
    normalise_gates: bool = True  # whether the weights of a token's experts add up to 1
    shared_expert_size: int = 0  # of a gated MLP that every token passes through
    delta: DeltaConfig | None = None
    tower: TowerConfig | None = None

    def __post_init__(self) -> None:
        if self.model_type not in FAMILIES:
            raise UserError(f"model_type {self.model_type!r} is not one of {', '.join(FAMILIES)}.")
        for name in SIZE_KEYS:
            require(getattr(self, name) > 0, f"{name} must be positive, not {getattr(self, name)!r}.")
        if self.num_heads % self.num_kv_heads:
            raise UserError(
                f"The number of heads ({self.num_heads}) must be a multiple of "
                f"the number of key-value heads ({self.num_kv_heads})."
            )
        require(
            0 < self.rotary_size <= self.head_size and self.rotary_size % 2 == 0,
            f"RoPE needs an even head size, or an even part of it, not {self.rotary_size}.",
        )
        require(
            bool(self.num_experts) <= self.active_experts <= self.num_experts,
            f"A token cannot use {self.active_experts} of {self.num_experts} experts.",
        )
        require(self.attention_layers, "At least one layer must have full attention.")
        sizes = [window for window in self.windows if window is not None]
        windows = tuple(self.windows) if sizes else (None,) * self.num_layers
        if len(windows) != self.num_layers or any(size < 1 for size in sizes):
            raise UserError(
                f"windows needs a positive size or None for each of {self.num_layers} layers, not {windows}."
            )
        object.__setattr__(self, "windows", windows)

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_share)

    @property
    def score_scale(self) -> float:
        return self.attention_multiplier or (self.query_scalar or self.head_size) ** -0.5

    @property
    def attention_layers(self) -> tuple[int, ...]:
        """Those that keep KV."""
        return tuple(index for index in range(self.num_layers) if not self.is_recurrent(index))

    def is_recurrent(self, layer: int) -> bool:
        return self.delta is not None and layer in self.delta.layers

    def rope(self, layer: int) -> Rope:
        is_local = self.windows[layer] and self.local_rope_theta
        return Rope(
            size=self.rotary_size,
            theta=(is_local and self.local_rope_theta) or self.rope_theta,
            scaling=None if is_local else self.rope_scaling,
            is_off=layer in self.unrotated_layers,
            sections=self.mrope_section,
            interleaved=self.family.mrope_interleaved,
        )

    def linear_shapes(self, layer: int) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of a layer's linear layers, by their Hugging Face names. Experts aside."""
        family, hidden = self.family, self.hidden_size
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        if self.delta is not None and self.is_recurrent(layer):
            heads, values = self.delta.value_heads, self.delta.value_heads * self.delta.value_size
            outputs = {"qkv": self.delta.channels, "z": values, "b": heads, "a": heads}
            shapes = {f"in_proj_{name}": (hidden, size) for name, size in outputs.items()}
            shapes["out_proj"] = values, hidden
        else:
            outputs = {"q_proj": queries * (1 + family.attention_gate), "k_proj": keys, "v_proj": keys}
            outputs = {"qkv_proj": sum(outputs.values())} if family.fused else outputs
            shapes = {name: (hidden, size) for name, size in outputs.items()} | {"o_proj": (queries, hidden)}
        if size := self.shared_expert_size if self.num_experts else self.mlp_size:
            outputs = {"gate_up_proj": 2 * size} if family.fused else {"gate_proj": size, "up_proj": size}
            shapes |= {name: (hidden, size) for name, size in outputs.items()} | {"down_proj": (size, hidden)}
        return shapes

    @property
    def weight_count(self) -> int:
        """The numbers in its matrices, which are nearly all of its weights. The vision tower aside."""
        return self._weights(self.num_experts)

    @property
    def active_weight_count(self) -> int:
        """Those that one token meets."""
        return self._weights(self.active_experts)

    def adapter_count(self, rank: int, targets: Collection[str] | None = None) -> int:
        """The numbers in LoRA adapters on all linear layers, and on the experts if `targets` has them."""
        each_expert = 3 * (self.hidden_size + self.mlp_size) * ("experts" in (targets or ()))
        return rank * (sum(map(sum, self._all_shapes)) + self.num_layers * self.num_experts * each_expert)

    def differences(self, other: "DecoderConfig") -> list[str]:
        """The names of the fields in which `other` differs."""
        return [name for name, value in vars(self).items() if value != getattr(other, name)]

    @property
    def _all_shapes(self) -> list[tuple[int, int]]:
        return [shape for layer in range(self.num_layers) for shape in self.linear_shapes(layer).values()]

    def _weights(self, experts: int) -> int:
        embeddings = self.vocab_size * (1 if self.tie_embeddings else 2)
        linear = sum(inputs * outputs for inputs, outputs in self._all_shapes)
        return linear + self.hidden_size * (self.num_layers * experts * 3 * self.mlp_size + embeddings)
