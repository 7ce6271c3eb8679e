"""`gfcr train` with a Hub model's name and one mistake. The Hub is a stand-in that notes what is asked."""

import logging

import huggingface_hub
import huggingface_hub.constants
import jax
import pytest

from gfcr_jax import data, quickstart
from gfcr_jax.cli import main

CONFIG = """\
from tests.support import small_config
def get_config():
    config = small_config(model="someone/tiny")
    {line}
    return config
"""


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys, caplog):
    """Runs the command, which must exit 2 without compiling. Returns its message and what it fetched."""
    fetched = set()

    def snapshot_download(name, *, allow_patterns, **_):
        fetched.update(set(allow_patterns) - {"adapter_config.json"})
        return str(quickstart.MODEL)

    def load_tokenizer(name, load=data.load_tokenizer, **options):
        fetched.add("tokenizer")
        return load(quickstart.MODEL, **options)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(data, "load_tokenizer", load_tokenizer)
    monkeypatch.syspath_prepend(tmp_path)  # so that the command's own addition is undone

    def run(*flags, line="pass"):
        (tmp_path / "mine.py").write_text(CONFIG.format(line=line))
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            assert main(["train", str(tmp_path / "mine.py"), "--workdir", str(tmp_path / "run"), *flags]) == 2
        assert "Compiling" not in caplog.text
        message = capsys.readouterr().err.partition("gfcr train: ")[2].replace(str(tmp_path), "")
        assert message.count("\n") == 1 and len(message) < 400
        return message, fetched

    return run


def test_the_fixture_would_notice_a_compile(refusal):
    with pytest.raises(AssertionError, match="Compiling"):
        refusal(line="import jax; jax.jit(lambda x: x + 7)(1.0); config.stepz = 1")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("stepz", "steps"),
        ("batch.grops", "batch.groups"),
        ("sampeling.temperature", "sampling"),
        ("batch.temperature", "sampling.temperature"),
        ("learning_rate", "optimizer.learning_rate"),
        ("optimizer.lr", "optimizer.learning_rate"),
        ("max_tokens", "sampling.max_new_tokens"),
    ],
)
def test_a_mistyped_key_gets_the_nearest_right_one(typed, meant, refusal):
    message, fetched = refusal(f"--config.{typed}=2")
    assert f"Did you mean --config.{meant}" in message
    message, fetched = refusal(line=f"config.{typed} = 2")
    assert "mine.py, line 4" in message and f"Did you mean config.{meant}?" in message
    assert not fetched


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("config.batch.update(grops=2)", "Did you mean config.batch.groups?"),
        ("config.steps = config.batch.grops", "Did you mean config.batch.groups?"),
        ("config.batch = {'grops': 2}", "Did you mean config.batch.groups?"),
        ("config.batch = {'groups': 2}", "config.batch is a section. Set its keys one by one"),
        ("config.data = 'train.jsonl'", "config.data is a section. Set its keys one by one"),
        ("config.batch.groups = 0", "config.batch.groups is 0, but must be at least 1"),
        ("config.learner.minibatches = 5", "at most batch.groups"),
        ("config.reward = 'maths'", "one of: math"),
    ],
)
def test_other_mistakes_in_the_file_fetch_nothing(line, expected, refusal):
    message, fetched = refusal(line=line)
    assert expected in message
    assert not fetched


@pytest.mark.parametrize(
    ("flag", "expected", "needed"),
    [
        ("mesh.data=7", "does not divide", {"config.json"}),
        ("mesh.rules={'hed': None}", "The logical axes are", {"config.json"}),
        ("sampling.max_new_tokens=100", "more than the model's context of 128", {"config.json"}),
        ("batch.group_size=1", "no advantage", {"config.json", "tokenizer"}),
        ("batch.groups=25", "only 24 usable prompts", {"config.json", "tokenizer"}),
        ("learner.microbatch_tokens=3", "takes 71", {"config.json", "tokenizer"}),
    ],
)
def test_impossible_sizes_never_fetch_the_weights(flag, expected, needed, refusal):
    message, fetched = refusal(f"--config.{flag}")
    assert expected in message
    assert fetched <= needed
