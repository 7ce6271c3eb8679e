"""Run folders written by hand."""

import json

from gfcr_jax.data._images.pictures import thumbnail_url
from tests.image_support import picture

MARK, THUMBNAIL = f"<image:{'a' * 32}>", thumbnail_url(picture(0))
HOSTILE = '</pre></script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"> & {{ 7 * 7 }}'
HEALTHY = {
    "reward": 0.5,
    "accuracy": 0.5,
    "entropy": 0.3,
    "updates": 1,
    "step_time": 0.1,
    "groups/closed": 8,
    "groups/informative": 6,
    "groups/all_correct": 1,
    "groups/all_wrong": 1,
    "rollouts/generated": 64,
    "rollouts/judged": 64,
    "rollouts/repeated": 20,
    "tokens/generated": 1000,
    "tokens/trained": 700,
    "tokens/no_gradient": 250,
    "tokens/no_gradient/truncated": 50,
    "tokens/dropped": 50,
    "completions/mean_length": 15,
    "completions/length_up_to/16": 40,
    "completions/length_up_to/32": 24,
    "decode/occupancy": 0.5,
}
SUPERVISED = {
    "loss": 1.5,
    "grad_norm": 0.7,
    "learning_rate": 1e-5,
    "entropy": 0.3,
    "updates": 1,
    "step_time": 0.1,
    "tokens/supervised": 900,
    "tokens/generated": 0,
    "tokens/trained": 0,
    "completions/length_up_to/16": 0,
    "decode/occupancy": 0,
}
DISTILLED = {
    "loss": 0.2,
    "grad_norm": 0.7,
    "updates": 1,
    "step_time": 0.1,
    "distill/kl": 0.4,
    "distill/teacher_tokens": 1500,
    "groups/closed": 8,
    "groups/single": 8,
    "groups/all_correct": 0,
    "groups/all_wrong": 0,
    "rollouts/generated": 8,
    "tokens/generated": 1000,
    "tokens/trained": 1000,
    "completions/clipped_ratio": 0.6,
    "completions/length_up_to/16": 8,
}


def rows(steps, changes=lambda step: {}, held_out=None, usual=HEALTHY):
    """A healthy run's metrics but for `changes`. With `held_out`, it is evaluated every 20 steps."""

    def evaluation(step):
        figures = held_out(step) if held_out and step % 20 == 0 else {}
        return {f"eval/{name}": value for name, value in figures.items()}

    later = [{"step": step} | usual | changes(step) | evaluation(step) for step in range(1, steps + 1)]
    return [{"step": 0} | evaluation(0), *later]


def rollout(step, *spans, **fields):
    """Each span is a text, an origin and a policy version."""
    spans = spans or [("an answer", "sampled", step - 1)]
    return {
        "step": step,
        "prompt_id": 3,
        "prompt": "a question",
        "id": 0,
        "status": "stopped",
        "reward": 1.0,
        "correct": True,
        "advantage": 0.5,
        "spans": [{"text": t, "tokens": 2, "origin": origin, "version": v} for t, origin, v in spans],
    } | fields


def evaluated(step, prompt, completion="an answer", **fields):
    """A line of evaluations.jsonl."""
    line = {"step": step, "set": "eval", "prompt_id": 0, "prompt": prompt, "answer": "4"}
    return line | {"completion": completion, "correct": False, "reward": 0.0, "length": 2} | fields


def part(name, **arguments):
    return {"name": name, "function": name, "arguments": arguments, "phase": "generate"}


def config(*chain, **keys):
    """The content of config.json."""
    usual = {"seed": 0, "optimizer": {"algorithm": "adam", "learning_rate": 1e-6}}
    return usual | keys | {"chain": list(chain), "changes": []}


def write_run(folder, metrics, rollouts=(), evaluations=None, config=None):
    folder.mkdir(parents=True)
    for name, lines in {"metrics": metrics, "rollouts": rollouts, "evaluations": evaluations}.items():
        if lines is not None:
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder
