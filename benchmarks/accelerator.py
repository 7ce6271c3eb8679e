"""Measures one GPU or TPU chip, with no network. The results file is rewritten after each part.

python benchmarks/accelerator.py [PART ...] [--out accelerator.json] [--toy]

rates         The device's own memory bandwidth and matmul rate.
kernels       Each attention kernel's error against float32, and its time.
steps         Whole steps of Qwen3-1.7B's shape, synchronous and under APRIL: the sampler's gap from the
              learner, and how near each comes to the device's rates. Weights are random, lengths scripted.
transformers  Its `generate` on the same shapes, if PyTorch is there.
quickstart    Trains it, with a kill and a resume.

It needs about 70 GiB on the device. `--toy` runs every part at a size for a CPU. For a machine with no
network, bundle.py fetches the packages.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

PARTS = "rates", "kernels", "steps", "transformers", "quickstart"


def measure(part: str, toy: bool, results: dict) -> dict:
    from hardware import kernels, killed_run, peer, steps, workload

    size = workload.TOY if toy else workload.FULL
    return {
        "rates": lambda: kernels.rates(size),
        "kernels": lambda: {"paged": kernels.paged(size), "packed": kernels.packed(size)},
        "steps": lambda: steps.steps(size, results["rates"]),
        "transformers": lambda: peer.transformers_generate(size),
        "quickstart": lambda: killed_run.killed_run(steps=80 if toy else 800),
    }[part]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all by default")
    parser.add_argument("--out", type=Path, default=Path("accelerator.json"))
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    chosen = {*args.parts, *["rates"] * ("steps" in args.parts)} or PARTS
    results: dict[str, dict] = {}
    args.out.write_text("{}\n")
    for part in (each for each in PARTS if each in chosen):
        start = time.perf_counter()
        # A process for each part, since JAX keeps a device and its memory until it exits.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                results[part] = process.submit(measure, part, args.toy, results).result()
            except Exception as error:
                traceback.print_exc()
                results[part] = {"failed": repr(error)}
        print(f"{part}, after {time.perf_counter() - start:.0f} s: {json.dumps(results[part])}", flush=True)
        args.out.write_text(json.dumps(results, indent=2) + "\n")
    sys.exit(any("failed" in result for result in results.values()))


if __name__ == "__main__":
    main()
