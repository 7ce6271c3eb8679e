"""Downloads the wheels that an offline CUDA image lacks, for Python 3.12 on x86-64 Linux.

python benchmarks/bundle.py wheels

Copy that folder and this repository to the machine. There, in the repository:

python -m pip install --no-index --no-deps wheels/*.whl
PYTHONPATH=. python benchmarks/accelerator.py

The image must have JAX, flax, optax, orbax-checkpoint, chex, transformers, pyarrow, matplotlib, sympy,
grpcio, prometheus-client and tiktoken. Name any other missing package after the folder.
"""

import subprocess
import sys
from pathlib import Path

MISSING = (
    "antlr4-python3-runtime",
    "chardet",
    "google-jetstream==0.2.2",
    "latex2sympy2-extended",
    "math-verify",
    "ml-collections",
    "shortuuid",
)


def main(folder: str, *more: str) -> None:
    options = ["--no-deps", "--only-binary=:all:", "--python-version=3.12", f"--dest={folder}"]
    options += [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_17", "2014")]
    options += [f"--constraint={Path(__file__).parents[1] / 'constraints.txt'}"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "--quiet", *options, *MISSING, *more], check=True
    )
    print(f"{folder} holds {sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**20:.1f} MiB.")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
