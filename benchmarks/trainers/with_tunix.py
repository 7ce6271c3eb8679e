"""Runs a job with Tunix's GRPOLearner and its own sampler."""

import functools
import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax import nnx
from job import Clock, Job
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

job = Job.from_command_line()
clock = Clock(lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))
sizes = transformers.AutoConfig.from_pretrained(job.model)
tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
tokenizer.pad_token = tokenizer.unk_token  # Tunix masks by id, and would not train an EOS that also pads
theta = sizes.rope_parameters["rope_theta"]
llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=theta)  # its attention does not pass it

mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
architecture = llama.ModelConfig(
    num_layers=sizes.num_hidden_layers,
    vocab_size=sizes.vocab_size,
    embed_dim=sizes.hidden_size,
    hidden_dim=sizes.intermediate_size,
    num_heads=sizes.num_attention_heads,
    head_dim=sizes.head_dim,
    num_kv_heads=sizes.num_key_value_heads,
    rope_theta=theta,
    norm_eps=sizes.rms_norm_eps,
    weight_tying=sizes.tie_word_embeddings,
)
sampling = base_rollout.RolloutConfig(
    max_tokens_to_generate=job.max_new_tokens,
    max_prompt_length=job.max_prompt_tokens,
    kv_cache_size=job.max_prompt_tokens + job.max_new_tokens,
    temperature=1.0,
    eos_tokens=[tokenizer.eos_token_id],
)


class Engine(rl_cluster.RLEngine):
    def generate(self, *args, **kwargs):
        sampling.seed = jax.random.key(len(clock.steps))  # or every step would draw the same numbers
        output = super().generate(*args, **kwargs)
        self.generated = sum(map(len, output.tokens))
        return output

    def update_actor(self, *args, **kwargs):
        result = super().update_actor(*args, **kwargs)
        jax.block_until_ready(nnx.state(self.actor_trainer.model))
        clock.end_step()
        return result


def reward(prompts, completions, answer, **columns):
    return clock.reward(prompts, completions, answer, engine.generated)


engine = Engine(
    actor=params.create_model_from_safe_tensors(job.model, architecture, mesh, dtype=jnp.float32),
    tokenizer=tokenizer,
    cluster_config=rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys((rl_cluster.Role.ACTOR, rl_cluster.Role.ROLLOUT), mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.chain(
                optax.clip_by_global_norm(job.max_grad_norm), optax.adam(job.learning_rate)
            ),
            mini_batch_size=job.groups,
            rollout_micro_batch_size=job.groups,
            # Trained all at once, the longer rollouts take more than 23 GiB.
            train_micro_batch_size=job.groups if job.max_new_tokens <= 64 else 1,
            max_steps=job.steps,
            eval_every_n_steps=job.steps + 1,
        ),
        rollout_config=sampling,
    ),
)
prompts, answers = (np.reshape(column, (-1, job.groups)) for column in (job.prompts, job.answers))
method = grpo_learner.GRPOConfig(num_generations=job.group_size, beta=0.0)
with mesh:
    grpo_learner.GRPOLearner(engine, method, reward).train(
        {"prompts": batch, "answer": gold} for batch, gold in zip(prompts, answers, strict=True)
    )
clock.save(f"Tunix {importlib.metadata.version('google-tunix')}, JAX {jax.__version__}")
