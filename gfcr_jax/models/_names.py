"""Each parameter's name in a Hugging Face checkpoint."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._decoder import Decoder
from gfcr_jax.models._layers import PROJECTIONS, Linear

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class NamedParam(NamedTuple):
    name: str
    param: nnx.Param
    kernel_of: Linear | None = None  # set for kernels, which a checkpoint stores transposed

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.param.shape if self.kernel_of is None else self.param.shape[::-1]


def named_params(model: Decoder) -> Iterator[NamedParam]:
    """The base model's parameters under their checkpoint names, in the order of the forward pass."""
    family = model.config.family
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if family.qk_norm:
        norms |= {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
    if family.output_norms:
        # Gemma gives "post_attention_layernorm" another meaning than Llama does.
        norms |= {
            "attention_output_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        }

    yield NamedParam(EMBEDDING, model.embedding)
    for index, layer in enumerate(model.layers):
        for attribute, name in norms.items():
            yield NamedParam(f"model.layers.{index}.{name}.weight", getattr(layer, attribute).scale)
        for name in PROJECTIONS:
            linear, prefix = getattr(layer, name), projection_name(index, name)
            yield NamedParam(f"{prefix}.weight", linear.kernel, kernel_of=linear)
            if linear.bias is not None:
                yield NamedParam(f"{prefix}.bias", linear.bias)
    yield NamedParam("model.norm.weight", model.final_norm.scale)
    if model.lm_head is not None:
        yield NamedParam(HEAD, model.lm_head)


def paths_by_name(config: DecoderConfig) -> dict[str, tuple[Any, ...]]:
    """Where in a `Decoder` each parameter is, by its checkpoint name."""
    model = nnx.eval_shape(lambda: Decoder(config))
    paths = {id(node): path for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}
    return {entry.name: paths[id(entry.param)] for entry in named_params(model)}


def projection_name(layer_index: int, name: str, root: str = "model") -> str:
    return f"{root}.layers.{layer_index}.{PROJECTIONS[name]}.{name}"


def decoder_name(stored_name: str) -> str | None:
    """A stored tensor's name in a text-only checkpoint, or None if the decoder has no use for it."""
    if stored_name.endswith("rotary_emb.inv_freq"):  # Llama 2 saved a table that follows from the config
        return None
    if stored_name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector.")):
        return None
    return stored_name.removeprefix("language_model.").replace("model.language_model.", "model.")
