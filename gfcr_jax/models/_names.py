"""Each parameter's name, as a text-only Hugging Face checkpoint has it. `_stored_names` has the others."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from gfcr_jax.models._blocks.layer import Layer
from gfcr_jax.models._blocks.parts import Linear
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._decoder import Decoder

TOWER = "tower."
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class NamedParam(NamedTuple):
    name: str
    param: nnx.Variable
    kernel_of: Linear | None = None  # set for kernels, which a checkpoint stores transposed

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = self.param.shape
        return shape if self.kernel_of is None else (*shape[:-2], shape[-1], shape[-2])


def named_params(model: Decoder) -> Iterator[NamedParam]:
    """The base model's parameters under their names. A run's fingerprint of a model depends on this order."""
    yield NamedParam(EMBEDDING, model.embedding)
    for index, layer in enumerate(model.layers):
        for name, *rest in _layer_params(layer):
            yield NamedParam(f"model.layers.{index}.{name}", *rest)  # type: ignore[arg-type]
    yield NamedParam("model.norm.weight", model.final_norm.scale)
    if model.lm_head is not None:
        yield NamedParam(HEAD, model.lm_head)
    if model.tower is not None:
        yield from (NamedParam(TOWER + name, weight) for name, weight in model.tower.tensors().items())


def paths_by_name(config: DecoderConfig) -> dict[str, tuple[Any, ...]]:
    """Where in a `Decoder` each parameter is, by its name. The frozen tower's are left out."""
    model = nnx.eval_shape(lambda: Decoder(config))
    paths = {id(node): path for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}
    return {entry.name: paths[id(entry.param)] for entry in named_params(model) if id(entry.param) in paths}


def projection_name(layer: Layer, name: str) -> str:
    """Of one of `layer.linears`, within that layer."""
    if any(name in names for names in layer.groups[:2]):
        return f"linear_attn.{name}" if layer.is_recurrent else f"self_attn.{name}"
    return f"mlp.shared_expert.{name}" if layer.config.num_experts else f"mlp.{name}"


def _layer_params(layer: Layer) -> Iterator[NamedParam]:
    config, family = layer.config, layer.config.family
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    norms |= {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm", "state_norm": "linear_attn.norm"}
    if family.output_norms:
        # These families give "post_attention_layernorm" another meaning than Llama does.
        norms |= {
            "attention_output_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        }
    for attribute, name in norms.items():
        if hasattr(layer, attribute):
            yield NamedParam(f"{name}.weight", getattr(layer, attribute).scale)

    linears = {projection_name(layer, name): linear for name, linear in layer.linears.items()}
    if config.num_experts:
        linears["mlp.gate"] = layer.experts.router
        linears |= {f"mlp.experts.{name}": linear for name, linear in layer.experts.projections.items()}
    if config.shared_expert_size:
        linears["mlp.shared_expert_gate"] = layer.shared_expert_gate
    for name, linear in linears.items():
        yield NamedParam(f"{name}.weight", linear.kernel, kernel_of=linear)
        if linear.bias is not None:
            yield NamedParam(f"{name}.bias", linear.bias)
    if layer.is_recurrent:
        for name, param in {
            "conv1d.weight": layer.conv,
            "A_log": layer.log_rate,
            "dt_bias": layer.step_bias,
        }.items():
            yield NamedParam(f"linear_attn.{name}", param)
