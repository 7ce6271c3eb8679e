import gc
import json
import os

# Before JAX or a Hugging Face library is imported: no test may ask a cloud metadata server or report use.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", "")  # nor write to the user's home

import jax
import pytest

from gfcr_jax import models
from tests.compiled_steps import reuse_compiled_steps
from tests.support import tiny_model
from tests.toy_chat import write_ascii_tokenizer

IS_PINNED_JAX = jax.__version_info__ < (0, 11)
# Their files take longest, so the workers start with them and end on short ones.
COSTLY_FOLDERS = ("training", "checkpoint", "step", "docs", "engine", "serving")


def pytest_configure(config):
    """These flags halve a tiny model's compile time. They double a real one's, so `-m hub` runs without."""
    if not config.option.markexpr.startswith("hub"):
        flags = "--xla_backend_optimization_level=1"
        if IS_PINNED_JAX:
            flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"  # a later flag wins
    if IS_PINNED_JAX:
        reuse_compiled_steps()
    gc.set_threshold(50_000)  # JAX's caches hold millions of objects, and each full collection walks them all


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in COSTLY_FOLDERS)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tiny programs spend their time compiling. Only whole runs and real models are optimised at all.

    Optimising changes rounding, and so what a model learns. Lest that follow from the test before, this comes
    ahead of the module's fixtures, and lets go of programs that were compiled the other way.
    """
    is_short = not any(item.get_closest_marker(name) for name in ("optimised", "hub"))
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(
        int(is_short)
    )  # for the processes that the test starts
    if is_short != jax.config.read("jax_disable_most_optimizations"):
        jax.config.update("jax_disable_most_optimizations", is_short)
        jax.clear_caches()


@pytest.fixture(scope="session")
def stand_in_model(tmp_path_factory):
    """A tiny random chat model, for examples that name a real one."""
    folder = tmp_path_factory.mktemp("model")
    models.save(tiny_model(vocab_size=128), folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": 2048}))
    return str(write_ascii_tokenizer(folder))
