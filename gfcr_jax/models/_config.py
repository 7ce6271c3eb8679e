"""The sizes and options of a decoder."""

import dataclasses

from gfcr_jax.errors import UserError, require
from gfcr_jax.models._rope import RopeScaling


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """What all models of one family share. The defaults are Llama's."""

    architecture: str  # the class that loads it in transformers
    activation: str = "silu"
    qkv_bias: bool = False
    qk_norm: bool = False  # each head's query and key are normalised before RoPE
    output_norms: bool = False  # the outputs of attention and the MLP are normalised too
    norm_offset: float = 0.0  # a norm multiplies by `norm_offset + scale`
    scaled_embedding: bool = False  # embeddings are multiplied by sqrt(hidden_size)


# Keyed by `model_type` in config.json.
FAMILIES = {
    "llama": Family(architecture="LlamaForCausalLM"),
    "mistral": Family(architecture="MistralForCausalLM"),
    "qwen2": Family(architecture="Qwen2ForCausalLM", qkv_bias=True),
    "qwen3": Family(architecture="Qwen3ForCausalLM", qk_norm=True),
    "gemma3_text": Family(
        architecture="Gemma3ForCausalLM",
        activation="gelu_pytorch_tanh",
        qk_norm=True,
        output_norms=True,
        norm_offset=1.0,
        scaled_embedding=True,
    ),
}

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
class DecoderConfig:
    """Everything about a `Decoder` but its weights. With only the sizes given, it is a plain Llama."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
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
        require(self.head_size % 2 == 0, f"RoPE needs an even head size, not {self.head_size}.")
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
    def attention_width(self) -> int:
        """A token's queries, keys, values and attended values together."""
        return 2 * (self.num_heads + self.num_kv_heads) * self.head_size

    @property
    def weight_count(self) -> int:
        """The numbers in its matrices, which are nearly all of its weights."""
        embeddings = self.vocab_size * (1 if self.tie_embeddings else 2)
        return self.hidden_size * (self.num_layers * (self.attention_width + 3 * self.mlp_size) + embeddings)

    def adapter_count(self, rank: int) -> int:
        """The numbers in LoRA adapters on all seven linear layers."""
        return rank * self.num_layers * (7 * self.hidden_size + self.attention_width + 3 * self.mlp_size)

    def differences(self, other: "DecoderConfig") -> list[str]:
        """The names of the fields in which `other` differs."""
        return [name for name, value in vars(self).items() if value != getattr(other, name)]
