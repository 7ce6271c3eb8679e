"""The sizes of a vision tower, and the tensors that it has in a checkpoint."""

import dataclasses
import math
import re


@dataclasses.dataclass(frozen=True, kw_only=True)
class TowerFamily:
    """What a family's tower is made of. Each part goes by its name in a checkpoint.

    Every tower embeds patches, runs pre-norm transformer layers, and merges each square of neighbouring
    patches into one token.
    """

    patch_embedding: str
    patch_bias: bool = True
    position_table: str | None
    layers: str
    """What comes before a layer's index. The next five names come after it."""
    norms: tuple[str, str]
    """Before attention, and before the MLP."""
    qkv: tuple[str, ...]
    """Three linear layers, or one that does the work of all three."""
    attention_output: str
    mlp_inputs: tuple[str, ...]
    """One linear layer, or a gate and the one that it multiplies."""
    mlp_output: str
    merger_norm: str
    merger: tuple[str, ...]
    """Linear layers, with a GELU between them."""
    merger_bias: bool = True
    rms_norm: bool = False
    tiled: bool = False
    """Whether a piece is a square tile of pixels, and not a list of a whole image's patches."""

    def depth_merger(self, index: int) -> list[str]:
        """The norm and the linear layers that make one of the deepstack features."""
        parts = (self.merger_norm, *self.merger)
        return [name.replace(".merger.", f".deepstack_merger_list.{index}.") for name in parts]


TOWER_FAMILIES = {
    "idefics3": TowerFamily(
        patch_embedding="vision_model.embeddings.patch_embedding",
        position_table="vision_model.embeddings.position_embedding",
        layers="vision_model.encoder.layers",
        norms=("layer_norm1", "layer_norm2"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.out_proj",
        mlp_inputs=("mlp.fc1",),
        mlp_output="mlp.fc2",
        merger_norm="vision_model.post_layernorm",
        merger=("connector.modality_projection.proj",),
        merger_bias=False,
        tiled=True,
    ),
    "qwen2_5_vl": TowerFamily(
        patch_embedding="visual.patch_embed.proj",
        patch_bias=False,
        position_table=None,
        layers="visual.blocks",
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        attention_output="attn.proj",
        mlp_inputs=("mlp.gate_proj", "mlp.up_proj"),
        mlp_output="mlp.down_proj",
        merger_norm="visual.merger.ln_q",
        merger=("visual.merger.mlp.0", "visual.merger.mlp.2"),
        rms_norm=True,
    ),
    "qwen3_vl": TowerFamily(
        patch_embedding="visual.patch_embed.proj",
        position_table="visual.pos_embed",
        layers="visual.blocks",
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        attention_output="attn.proj",
        mlp_inputs=("mlp.linear_fc1",),
        mlp_output="mlp.linear_fc2",
        merger_norm="visual.merger.norm",
        merger=("visual.merger.linear_fc1", "visual.merger.linear_fc2"),
    ),
}

_STORED_NAME = re.compile(r"(?:model\.|language_model\.)*((?:visual|vision_model|connector)\..+)")

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TowerConfig:
    """Everything that decides what a tower computes, apart from its weights."""

    kind: str
    """A key of `TOWER_FAMILIES`. Several model types share each."""
    image_token_id: int
    output_size: int
    """The decoder's hidden size."""
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    activation: str
    norm_eps: float = 1e-6
    channels: int
    patch_size: int
    frames: int = 1
    """How many frames of a video one patch spans. A still image is repeated to fill them."""
    merge_size: int
    """The side of a token, in patches."""
    num_positions: int = 0
    """Entries in the table of learned positions, which stands for a square."""
    rope_theta: float | None = None
    window_size: int | None = None
    """The side of an attention window, in tokens."""
    full_layers: tuple[int, ...] = ()
    """In a tower with windows, the layers that see the whole image."""
    depth_layers: tuple[int, ...] = ()
    """The layers whose outputs become deepstack features."""

    def __post_init__(self) -> None:
        for name in ("full_layers", "depth_layers"):  # JSON gives them back as lists
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def family(self) -> TowerFamily:
        return TOWER_FAMILIES[self.kind]

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def patch_features(self) -> int:
        return self.channels * self.frames * self.patch_size**2

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def depth_features(self) -> int:
        return len(self.depth_layers)

    @property
    def width(self) -> int:
        """Of a token's features: its embedding, then each deepstack feature."""
        return (1 + self.depth_features) * self.output_size

    @property
    def weight_count(self) -> int:
        return sum(map(math.prod, tower_shapes(self).values()))

    def reads_like(self, other: "TowerConfig") -> bool:
        """Whether both towers take the same pixels, and make the same number of tokens of them."""
        names = ("kind", "channels", "patch_size", "frames", "merge_size")
        return all(getattr(self, name) == getattr(other, name) for name in names)


def tower_name(stored_name: str) -> str | None:
    """A checkpoint tensor's name within the tower, or None if it belongs to something else.

    >>> tower_name("model.visual.pos_embed.weight"), tower_name("lm_head.weight")
    ('visual.pos_embed.weight', None)
    """
    match = _STORED_NAME.fullmatch(stored_name)
    return match[1] if match else None


def tower_shapes(config: TowerConfig) -> Shapes:
    """The stored shape of each of the tower's tensors."""
    family, hidden = config.family, config.hidden_size
    merged = hidden * config.patches_per_token
    frames = () if family.tiled else (config.frames,)
    kernel = (hidden, config.channels, *frames, config.patch_size, config.patch_size)

    shapes = _part(family.patch_embedding, kernel, bias=family.patch_bias)
    if family.position_table:
        shapes |= _part(family.position_table, (config.num_positions, hidden), bias=False)
    layer = layer_shapes(config)
    for index in range(config.num_layers):
        shapes |= {f"{family.layers}.{index}.{name}": shape for name, shape in layer.items()}
    mergers = [(hidden, [family.merger_norm, *family.merger])]
    mergers += [(merged, family.depth_merger(index)) for index in range(config.depth_features)]
    for norm_size, (norm, *inner, last) in mergers:
        shapes |= _part(norm, (norm_size,), bias=not family.rms_norm)
        for name in inner:
            shapes |= _part(name, (merged, merged))
        shapes |= _part(last, (config.output_size, merged), bias=family.merger_bias)
    return shapes


def layer_shapes(config: TowerConfig) -> Shapes:
    """The tensors of one layer, by their names within it."""
    family, hidden = config.family, config.hidden_size
    shapes = _part(family.attention_output, (hidden, hidden))
    shapes |= _part(family.mlp_output, (hidden, config.mlp_size))
    for name in family.norms:
        shapes |= _part(name, (hidden,), bias=not family.rms_norm)
    for name in family.qkv:
        shapes |= _part(name, (3 * hidden // len(family.qkv), hidden))
    for name in family.mlp_inputs:
        shapes |= _part(name, (config.mlp_size, hidden))
    return shapes


def _part(name: str, shape: tuple[int, ...], bias: bool = True) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})
