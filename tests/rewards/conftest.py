import gzip
import json
import os
from pathlib import Path

import pytest

from gfcr_jax.rewards._reward import Submissions


@pytest.fixture
def public_rows():
    """Reads a public data set from the folder GFCR_TEST_DATA, or skips the test."""

    def read(name):
        path = Path(os.environ.get("GFCR_TEST_DATA", ""), name)
        if "GFCR_TEST_DATA" not in os.environ or not path.exists():
            pytest.skip(f"set GFCR_TEST_DATA to a folder that holds {name}")
        data = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
        return (
            json.loads(data) if name.endswith(".json") else [json.loads(line) for line in data.splitlines()]
        )

    return read


@pytest.fixture
def grade():
    """Returns the (reward, status) of each completion against one row."""

    def run(reward, row, *completions):
        batch = Submissions([row] * len(completions), completions, [[] for _ in completions], {})
        return [(verdict.reward, verdict.status) for verdict in reward.grade(batch)]

    return run
