"""The package as pip installs it, used outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url_trains_reports_and_launches(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    pip, target = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{ROOT.as_uri()}"], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", target, *tmp_path.glob("*.whl")], check=True)
    assert (target / "gfcr_jax" / "py.typed").exists()

    def gfcr(*arguments):
        # -S leaves out the editable install, which could supply a file that the wheel lacks.
        paths = os.pathsep.join([str(target), sysconfig.get_path("purelib")])
        settings = os.environ | {"PYTHONPATH": paths, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        command = [sys.executable, "-S", target / "bin" / "gfcr", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=settings, text=True)

    gfcr("train", "quickstart", "--workdir", "run", "--config.steps=2")
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 2
    assert "run/report.html" in gfcr("report", "run")
    assert "#SBATCH" in gfcr("launch", "slurm", "quickstart", "--dry-run")
