"""transformers' `generate` on the same shapes."""

import importlib.util
import time

from hardware.workload import Workload


def transformers_generate(workload: Workload) -> dict:
    """Every rollout takes the median length. This flatters it: its batch would wait for the longest."""
    if importlib.util.find_spec("torch") is None:
        return {"skipped": "PyTorch is not installed"}
    import torch
    import transformers

    shape, has_gpu = workload.model, torch.cuda.is_available()
    if not has_gpu and shape.weight_count > 10**8:
        return {"skipped": "PyTorch sees no GPU"}
    config = transformers.Qwen3Config(
        num_hidden_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.mlp_size,
        num_attention_heads=shape.num_heads,
        num_key_value_heads=shape.num_kv_heads,
        head_dim=shape.head_size,
        vocab_size=shape.vocab_size,
        tie_word_embeddings=shape.tie_embeddings,
    )
    with torch.device("cuda" if has_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = torch.randint(
            shape.vocab_size, (workload.groups * workload.group_size, workload.prompt_tokens)
        )

    def generate(tokens: int) -> float:
        start = time.perf_counter()
        drawn = model.generate(prompts, max_new_tokens=tokens, do_sample=True, top_k=0).cpu()
        return (drawn.numel() - prompts.numel()) / (time.perf_counter() - start)

    generate(2)
    return {"transformers": transformers.__version__, "tokens_a_second": generate(workload.median)}
