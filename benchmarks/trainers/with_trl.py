"""Runs a job with TRL's GRPOTrainer."""

import tempfile

import torch
import transformers
import trl
from datasets import Dataset
from job import Clock, Job

job, on_gpu = Job.from_command_line(), torch.cuda.is_available()
clock = Clock(torch.cuda.max_memory_allocated) if on_gpu else Clock()


def reward(prompts, completions, answer, completion_ids, **columns):
    return clock.reward(prompts, completions, answer, sum(map(len, completion_ids)))


class EndOfStep(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        if on_gpu:
            torch.cuda.synchronize()
        clock.end_step()


with tempfile.TemporaryDirectory() as workdir:
    settings = trl.GRPOConfig(
        output_dir=workdir,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not on_gpu,
        max_steps=job.steps,
        per_device_train_batch_size=job.groups * job.group_size,
        num_generations=job.group_size,
        max_completion_length=job.max_new_tokens,
        shuffle_dataset=False,
        loss_type="grpo",
        beta=0.0,
        learning_rate=job.learning_rate,
        lr_scheduler_type="constant",
        max_grad_norm=job.max_grad_norm,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_dict({"prompt": job.prompts, "answer": job.answers})
    trl.GRPOTrainer(job.model, reward, args=settings, train_dataset=rows, callbacks=[EndOfStep()]).train()
clock.save(f"TRL {trl.__version__}, PyTorch {torch.__version__}")
