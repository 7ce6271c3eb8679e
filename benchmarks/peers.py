"""Times synchronous GRPO on SmolLM2-135M-Instruct with gfcr_jax, TRL and Tunix, one after another.

python benchmarks/peers.py --gsm8k gsm8k_train.jsonl --out build/peers

Each peer is installed from its registry package into an environment of its own under --out, and gets the
prompts that gfcr_jax drew, in the same order. With an accelerator, make only one visible.
"""

import argparse
import dataclasses
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import transformers
from huggingface_hub import hf_hub_download
from trainers.job import Job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
)
PARAMETERS = 134_515_008
GROUPS, GROUP_SIZE = 4, 4
TRAINERS = Path(__file__).with_name("trainers")
# Each inner list is one call of pip. PyTorch comes first, so that nothing chooses another build of it.
PACKAGES = {"trl": [["torch==2.13.0"], ["trl==1.20.0"]], "tunix": [["google-tunix==0.1.8", "{jax}"]]}
PROBE = """
import time, jax, jax.numpy as jnp, numpy as np
def rate(multiply, x):
    def once():
        start = time.perf_counter()
        jax.block_until_ready(multiply(x, x))
        return time.perf_counter() - start
    return 2 * len(x) ** 3 / min(once() for _ in range(10))
x = np.ones((2048, 2048) if jax.default_backend() == "cpu" else (8192, 8192), np.float32)
on_host = rate(np.matmul, x[:2048, :2048].copy())
print(jax.default_backend(), max(rate(jax.jit(jnp.matmul), jnp.asarray(x)), on_host))
"""


def sums(count: int) -> list[tuple[str, str]]:
    pairs = random.Random(0).sample([(a, b) for a in range(2, 21) for b in range(2, 21)], count)
    return [(f"What is {a} + {b}?", str(a + b)) for a, b in pairs]


def gsm8k(file: Path, count: int) -> list[tuple[str, str]]:
    rows = map(json.loads, file.read_text().splitlines()[:count])
    return [(row["question"], row["answer"].split("####")[1].strip().replace(",", "")) for row in rows]


def make_job(problems: list[tuple[str, str]], max_new_tokens: int) -> tuple[Job, dict[str, int]]:
    """The job, and each prompt's length."""
    (folder,) = {str(Path(hf_hub_download(MODEL, name)).parent) for name in FILES}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question, _ in problems]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    lengths = {prompt: len(tokenizer.encode(prompt)) for prompt in prompts}
    return Job(
        model=folder,
        prompts=prompts,
        answers=[answer for _, answer in problems],
        steps=len(prompts) // GROUPS,
        groups=GROUPS,
        group_size=GROUP_SIZE,
        max_prompt_tokens=max(lengths.values()),
        max_new_tokens=max_new_tokens,
    ), lengths


def install(peer: str, base: str, platform: str, out: Path) -> Path:
    """The Python of the peer's environment."""
    folder = out / peer
    python, jax = folder / "bin" / "python", {"gpu": "jax[cuda13]", "tpu": "jax[tpu]"}.get(platform, "jax")
    if not (folder / "installed").exists():
        subprocess.run([base, "-m", "venv", folder], check=True)
        for packages in PACKAGES[peer]:
            wanted = [package.format(jax=jax) for package in packages]
            subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        (folder / "installed").touch()
    return python


def run(
    trainer: str, python: str | Path, job: Job, cache: str, log: Path, checkout: Path | None = None
) -> dict:
    """Runs the job in a new process, and gives each step's seconds. `checkout` holds another gfcr_jax."""
    settings = {"JAX_COMPILATION_CACHE_DIR": cache, "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings |= {"PYTHONPATH": str(checkout.resolve())} if checkout else {}
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        given, result = Path(folder, "job.json"), Path(folder, "result.json")
        given.write_text(json.dumps(dataclasses.asdict(job)))
        command, start = [python, TRAINERS / f"with_{trainer}.py", given, result], time.time()
        if code := subprocess.call(command, env=os.environ | settings, stdout=output, stderr=output):
            how = "was killed, perhaps for lack of memory" if code == -signal.SIGKILL else "failed"
            sys.exit(f"{trainer} {how}. See {log}.")
        measured = json.loads(result.read_text())
    for step in measured["steps"]:
        decoded, scored, ended = (step.pop(moment) for moment in ("decoded", "scored", "ended"))
        step["seconds"] = [ended - start, decoded - start, scored - decoded, ended - scored]
        start = ended
    return measured


def in_drawn_order(job: Job, measured: dict) -> Job:
    prompts = [prompt for step in measured["steps"] for prompt in step["prompts"]]
    answers = dict(zip(job.prompts, job.answers, strict=True))
    return dataclasses.replace(job, prompts=prompts, answers=[answers[prompt] for prompt in prompts])


def table(results: dict[str, dict], lengths: dict[str, int], matmul_rate: float) -> str:
    """Means over the steps after the first. The arithmetic needed is 8 FLOPs a parameter and token."""
    lines = [
        "| Trainer | Step, s | Decode | Reward | Update | Tokens a step | Decoded a second | Mean reward | "
        "Share of matmul rate | Peak GiB | First step, s | With cache |",
        "|---" * 12 + "|",
    ]
    for name, result in results.items():
        first, *steps = result["steps"]
        whole, decode, score, update = np.mean([step["seconds"] for step in steps], axis=0)
        tokens, reward = (np.mean([step[key] for step in steps]) for key in ("tokens", "reward"))
        prompts = np.mean([sum(map(lengths.get, step["prompts"])) for step in steps])
        share = f"{8 * PARAMETERS * (tokens + prompts) / whole / matmul_rate:.0%}"
        cells = [f"{whole:.1f}", f"{decode:.1f}", f"{score:.3f}", f"{update:.1f}", f"{tokens:.0f}"]
        cells += [f"{tokens / decode:.0f}", f"{reward:.2f}", "" if name == "gfcr_jax" else share]
        cells += [f"{steps[-1]['peak_bytes'] / 2**30:.1f}", f"{first['seconds'][0]:.0f}"]
        cells += [f"{result['cached']:.0f}" if "cached" in result else ""]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def compare(
    shape: str,
    job: Job,
    pythons: dict[str, Path],
    out: Path,
    results: dict[str, dict],
    *,
    cached: bool,
    baseline: Path | None,
) -> None:
    """Fills `results` as each trainer ends, so that a failure loses none of them."""
    entries = [("gfcr_jax", "gfcr", True), ("gfcr_jax, no skipping", "gfcr", False)]
    entries += [("baseline, no skipping", "gfcr", False)] * bool(baseline)
    for name, trainer, skips in entries + [(peer, peer, False) for peer in pythons]:
        python, log = pythons.get(trainer, sys.executable), out / f"{shape}_{trainer}.log"
        given = dataclasses.replace(job, skip_zero_advantage=skips)
        if trainer != "gfcr":
            given = in_drawn_order(given, results["gfcr_jax"])
        with tempfile.TemporaryDirectory() as cache:
            results[name] = run(trainer, python, given, cache, log, baseline if "baseline" in name else None)
            if cached and name in ("gfcr_jax", "tunix"):
                again = run(trainer, python, dataclasses.replace(given, steps=1), cache, log)
                results[name]["cached"] = again["steps"][0]["seconds"][0]
        print(f"{shape}: {name} is done ({results[name]['versions']})", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="for environments, logs and results")
    parser.add_argument("--gsm8k", type=Path, help="its training set; without it only the sums are timed")
    parser.add_argument("--no-sums", action="store_true", help="time GSM8K alone")
    parser.add_argument("--peers", nargs="*", choices=list(PACKAGES), default=list(PACKAGES))
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit, to time as well")
    parser.add_argument("--trl-python", default=sys.executable, help="it decides which PyTorch pip finds")
    parser.add_argument("--tunix-python", default="python3.12", help="Tunix needs 3.12 or later")
    parser.add_argument("--steps", type=int, help="timed steps after the first (sums: 4, GSM8K: 2)")
    parser.add_argument("--max-new-tokens", type=int, help="sums: 64, GSM8K: 256")
    parser.add_argument("--no-restart", action="store_true", help="leave out the start with a compile cache")
    args = parser.parse_args()
    if "tunix" in args.peers and not shutil.which(args.tunix_python):
        parser.error(f"there is no {args.tunix_python}: give --tunix-python, or --peers trl")
    if args.baseline and not (args.baseline / "gfcr_jax").is_dir():
        parser.error(f"{args.baseline} has no gfcr_jax folder: give --baseline the root of a checkout")
    if args.no_sums and not args.gsm8k:
        parser.error("--no-sums leaves nothing to time: give --gsm8k too")
    args.out.mkdir(parents=True, exist_ok=True)
    platform, rate = subprocess.check_output([sys.executable, "-c", PROBE], text=True).split()
    bases = {"trl": args.trl_python, "tunix": args.tunix_python}
    pythons = {peer: install(peer, bases[peer], platform, args.out.resolve()) for peer in args.peers}
    shapes = {} if args.no_sums else {"sums": (sums(GROUPS * (1 + (args.steps or 4))), 64)}
    if args.gsm8k:
        shapes["gsm8k"] = gsm8k(args.gsm8k, GROUPS * (1 + (args.steps or 2))), 256
    print(f"Platform: {platform}, with a float32 matmul rate of {float(rate) / 1e9:.0f} GFLOP/s.")
    for shape, (problems, limit) in shapes.items():
        job, lengths = make_job(problems, args.max_new_tokens or limit)
        results: dict[str, dict] = {}
        try:
            cached = shape == "sums" and not args.no_restart
            compare(shape, job, pythons, args.out, results, cached=cached, baseline=args.baseline)
        finally:
            (args.out / f"{shape}.json").write_text(json.dumps(results, indent=1))
            print(f"\n{shape}\n\n{table(results, lengths, float(rate))}", flush=True)


if __name__ == "__main__":
    main()
