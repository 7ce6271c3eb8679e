"""Runs a job with gfcr_jax's `grpo`."""

import tempfile

import jax
from job import Clock, Job

import gfcr_jax as gfcr

job = Job.from_command_line()
clock = Clock(lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))


def reward(prompts, completions, answer, completion_ids, **columns):
    return clock.reward(prompts, completions, answer, sum(map(len, completion_ids)))


config = gfcr.default_config()
config.model, config.dtype, config.reward = job.model, "float32", reward
config.steps, config.max_idle_steps = job.steps, 0
config.data.train = [{"prompt": p, "answer": a} for p, a in zip(job.prompts, job.answers, strict=True)]
config.data.chat = "never"
config.batch.groups, config.batch.group_size = job.groups, job.group_size
config.sampling.max_prompt_tokens = job.max_prompt_tokens
config.sampling.max_new_tokens = job.max_new_tokens
config.learner.skip_zero_advantage = job.skip_zero_advantage
config.optimizer.learning_rate, config.optimizer.max_grad_norm = job.learning_rate, job.max_grad_norm
with tempfile.TemporaryDirectory() as workdir:
    for step, row in zip(clock.steps, gfcr.train(config, workdir), strict=True):
        step["ended"] = row["time"]
clock.save(f"gfcr_jax, JAX {jax.__version__}")
