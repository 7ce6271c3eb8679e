"""A decoder layer: attention or a Gated DeltaNet, and then an MLP or a mixture of experts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from gfcr_jax.models._blocks.delta_rule import DeltaInputs
from gfcr_jax.models._blocks.experts import Experts, Spread
from gfcr_jax.models._blocks.parts import KEPT, Linear, RMSNorm, random_matrix
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._rope import rotate

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
_OUTPUTS = ("o_proj", "out_proj", "down_proj")  # the linear layers that write to the residual stream
_INTO_MIXER, _FROM_MIXER, _INTO_MLP, _FROM_MLP = range(4)


class Layer(nnx.Module):
    """A layer, as the two halves on either side of the caller's function in which tokens meet.

    Each half is jitted and all layers of a kind have the same structure, so JAX traces, differentiates and
    lowers one layer however many there are.
    """

    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs, index: int):
        self.config, self.is_recurrent = config, config.is_recurrent(index)
        family, hidden = config.family, config.hidden_size
        # Keeps the variance of the residual stream independent of depth at the start of training.
        gain = (2 * config.num_layers) ** -0.5

        groups: list[tuple[str, ...]] = [()]
        for name, shape in config.linear_shapes(index).items():
            is_output, in_mlp = name in _OUTPUTS, len(groups) > _INTO_MLP
            bias = config.attention_bias or (family.qkv_bias and not is_output)
            bias = config.mlp_bias if in_mlp else bias and not self.is_recurrent
            setattr(self, name, Linear(*shape, bias=bias, rngs=rngs, gain=gain if is_output else 1.0))
            groups = [*groups, (name,), ()] if is_output else [*groups[:-1], (*groups[-1], name)]
        self.groups = tuple(groups[:-1])  # the names of the linear layers, by the input that they share

        if config.num_experts:
            self.experts = Experts(config, rngs, gain)
        if config.shared_expert_size:
            self.shared_expert_gate = Linear(hidden, 1, bias=False, rngs=rngs)
        if family.input_norms:
            self.attention_norm, self.mlp_norm = RMSNorm(hidden, config), RMSNorm(hidden, config)
        if family.output_norms:
            self.attention_output_norm, self.mlp_output_norm = (
                RMSNorm(hidden, config),
                RMSNorm(hidden, config),
            )
        if (delta := config.delta) and self.is_recurrent:
            self.conv = random_matrix(rngs, (delta.channels, 1, delta.conv_width), delta.conv_width**-0.5)
            # [value heads] At the start, heads forget over anything from ten tokens to a thousand.
            self.log_rate = nnx.Param(jnp.log(jnp.geomspace(1e-3, 1e-1, delta.value_heads)))
            self.step_bias = nnx.Param(jnp.ones(delta.value_heads, jnp.float32))
            self.state_norm = RMSNorm(delta.value_size, config, offset=0.0)
        elif family.qk_norm:
            heads = (config.num_heads, config.num_kv_heads) if family.qk_norm == "whole" else (1, 1)
            self.q_norm, self.k_norm = (RMSNorm(count * config.head_size, config) for count in heads)

    @property
    def linears(self) -> dict[str, Linear]:
        """By their Hugging Face names. The experts and their gates are not among them."""
        return {name: getattr(self, name) for names in self.groups for name in names}

    @jax.jit
    def before_mixing(self, x: jax.Array, rope: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array | None]:
        """From the residual stream `x[N, hidden]` to what tokens exchange, and any gate on the result.

        That is `DeltaInputs`, or else `q[N, H, Dh]`, `k[N, Hkv, Dh]` and `v[N, Hkv, Dh]`.
        """
        config, family = self.config, self.config.family
        projected = self.project(self.attention_norm(x) if family.input_norms else x, _INTO_MIXER)
        if self.is_recurrent:
            return self._delta_inputs(*projected)
        if family.fused:
            queries, keys = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
            projected = jnp.split(projected[0], [queries, queries + keys], axis=1)
        (q, k, v), gate = projected, None
        if family.attention_gate:
            q, gate = jnp.split(q.reshape(len(x), config.num_heads, -1), 2, axis=-1)
        if family.qk_norm == "whole":
            q, k = self.q_norm(q.astype(jnp.float32)), self.k_norm(k.astype(jnp.float32))
        q, k, v = (y.reshape(len(x), -1, config.head_size) for y in (q, k, v))
        if family.qk_norm == "head":
            q, k = self.q_norm(q.astype(jnp.float32)), self.k_norm(k.astype(jnp.float32))
        q = rotate(q, rope) * config.score_scale
        return (q.astype(x.dtype), rotate(k, rope).astype(x.dtype), v), gate

    @functools.partial(jax.jit, static_argnums=5)
    def after_mixing(
        self, x: jax.Array, mixed: jax.Array, gate: jax.Array | None, given: jax.Array | None, spread: Spread
    ) -> tuple[jax.Array, jax.Array | None]:
        """Adds `mixed`, then the MLP's output, to `x[N, hidden]`. Also returns any choice of experts."""
        config, family = self.config, self.config.family
        if gate is not None:
            gate = gate.reshape(mixed.shape).astype(jnp.float32)
            mixed = (
                self.state_norm(mixed) * jax.nn.silu(gate)
                if self.is_recurrent
                else mixed * jax.nn.sigmoid(gate)
            )

        def added(x: jax.Array, update: jax.Array, norm: str) -> jax.Array:
            update = getattr(self, norm)(update) if family.output_norms else update
            return x + (update if config.residual_multiplier == 1 else update * config.residual_multiplier)

        (update,) = self.project(mixed.reshape(len(x), -1).astype(x.dtype), _FROM_MIXER)
        x = added(x, update, "attention_output_norm")
        inputs, chosen = self.mlp_norm(x) if family.input_norms else x, None
        if not config.num_experts:
            update = self._mlp(inputs)
        else:
            update, chosen = self.experts(inputs, given, spread)
            if config.shared_expert_size:
                update += jax.nn.sigmoid(self.shared_expert_gate(inputs)) * self._mlp(inputs)
        return added(x, update, "mlp_output_norm"), chosen

    def project(self, x: jax.Array, group: int) -> list[jax.Array]:
        """The outputs of one group of linear layers, which all read `x`."""
        return [checkpoint_name(getattr(self, name)(x), KEPT) for name in self.groups[group]]

    def _mlp(self, x: jax.Array) -> jax.Array:
        family, projected = self.config.family, self.project(x, _INTO_MLP)
        gate, up = jnp.split(projected[0], 2, axis=1) if family.fused else projected
        return self.project(_ACTIVATIONS[family.activation](gate) * up, _FROM_MLP)[0]

    def _delta_inputs(
        self, channels: jax.Array, gate: jax.Array, strength: jax.Array, step: jax.Array
    ) -> tuple[DeltaInputs, jax.Array]:
        delta = self.config.delta
        assert delta is not None

        def by_head(x: jax.Array) -> jax.Array:
            return x.reshape(len(x), delta.key_heads, -1)

        def regrouped(x: jax.Array) -> jax.Array:
            """A checkpoint has all queries, then all keys, then all values."""
            keys = delta.key_heads * delta.key_size
            return jnp.concatenate(list(map(by_head, jnp.split(x, [keys, 2 * keys], axis=1))), axis=-1)

        step = jax.nn.softplus(step.astype(jnp.float32) + self.step_bias[...])
        return DeltaInputs(
            channels=regrouped(channels),
            log_decay=by_head(-jnp.exp(self.log_rate[...].astype(jnp.float32)) * step),
            strength=by_head(jax.nn.sigmoid(strength.astype(jnp.float32))),
            taps=regrouped(self.conv[...][:, 0].T),
            key_size=delta.key_size,
        ), gate
