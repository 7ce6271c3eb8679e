"""Writes `fixtures/format_N/`: a tiny model and two steps of a run, in the current checkpoint format.

    python -m tests.checkpoint.make_fixture

Run it once for each new format version, and keep the older folders: they are what later releases must open.
"""

import json
import shutil
from pathlib import Path

from flax import nnx

import gfcr_jax as gfcr
from gfcr_jax import models, quickstart
from gfcr_jax.checkpoint._manifest import FORMAT_VERSION
from tests.support import skip_reuse_and_drop

FIXTURES = Path(__file__).parent / "fixtures"


def even_start(completions, **columns):
    """A random model earns this about half the time, so that every transform has something to keep."""
    return [float(text[:1] in "02468ace?") for text in completions]


def fixture_config(model):
    config = gfcr.default_config()
    config.model, config.reward, config.steps = str(model), even_start, 2
    config.pipeline = skip_reuse_and_drop
    config.data.train = [{"prompt": f"{number}=", "answer": "0"} for number in range(10, 22)]
    config.batch.groups, config.batch.group_size, config.sampling.slots = 2, 3, 4
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 4, 12
    config.replay.capacity, config.optimizer.learning_rate = 128, 1e-2
    return config


def main():
    folder = FIXTURES / f"format_{FORMAT_VERSION}"
    folder.mkdir(parents=True)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    source = shutil.copytree(quickstart.MODEL, folder / "source")
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | sizes))
    models.save(models.Decoder(models.read_config(source), nnx.Rngs(0)), folder / "model", source=source)
    shutil.rmtree(source)

    run = folder / "run"
    gfcr.train(fixture_config(folder / "model"), run)
    # These three name this machine.
    (run / ".lock").unlink()
    (run / "config.json").unlink()
    identity = json.loads((run / "run.json").read_text()) | {"model": "model"}
    (run / "run.json").write_text(json.dumps(identity, indent=2) + "\n")
    gfcr.export(run, folder / "export", base_model=str(folder / "model"))
    (folder / "export" / "model.safetensors").rename(folder / "trained.safetensors")
    shutil.rmtree(folder / "export")


if __name__ == "__main__":
    main()
