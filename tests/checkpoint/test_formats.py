"""Runs that earlier releases wrote, by `make_fixture.py`. Never remake one to get a test to pass."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import gfcr_jax as gfcr
from gfcr_jax.checkpoint._manifest import FORMAT_VERSION
from tests.checkpoint.make_fixture import FIXTURES, fixture_config
from tests.checkpoint.support import lines, saved_steps


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_committed_run_exports_and_resumes_with_nothing_let_go(version, tmp_path, caplog):
    fixture = FIXTURES / f"format_{version}"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    gfcr.export(run, tmp_path / "export", base_model=str(fixture / "model"))
    exported = load_file(tmp_path / "export" / "model.safetensors")
    np.testing.assert_equal(exported, load_file(fixture / "trained.safetensors"))

    config = fixture_config(fixture / "model")
    config.steps = 3
    *before, last = gfcr.train(config, run)
    assert "has changed" not in caplog.text
    assert (before, saved_steps(run)) == (lines(fixture / "run" / "metrics.jsonl"), [2, 3])
    files = "run.json", "checkpoints/2/manifest.json", "checkpoints/3/manifest.json"
    versions = [json.loads((run / name).read_text())["format_version"] for name in files]
    assert versions == [FORMAT_VERSION, version, FORMAT_VERSION]
    carried = before[-1]["tokens/in_flight"]
    spent = last["tokens/trained"] + last["tokens/no_gradient"] + last["tokens/dropped"]
    assert 0 < carried == spent + last["tokens/in_flight"] - last["tokens/generated"]
    assert last["total/tokens/generated"] == before[-1]["total/tokens/generated"] + last["tokens/generated"]
