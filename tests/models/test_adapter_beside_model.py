import shutil

import huggingface_hub
import pytest

from gfcr_jax import UserError, models, quickstart
from tests.support import tiny_model


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(quickstart.MODEL, tmp_path / "model")
    (tmp_path / "model" / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    return tmp_path / "model"


@pytest.mark.parametrize("read", [models.load, models.read_config])
def test_an_adapter_beside_a_model_is_refused_until_it_is_moved(folder, read):
    with pytest.raises(UserError, match=r"adapter beside.*merge_and_unload.*move adapter_config.json"):
        read(folder)
    (folder / "adapter_config.json").unlink()
    assert models.read_config(folder) == models.read_config(quickstart.MODEL)


def test_a_hub_repository_is_refused_before_its_weights_are_fetched(folder, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def download(name, allow_patterns, **options):
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(UserError, match=r"someone/tuned holds a PEFT adapter.*download it to a folder"):
        models.load("someone/tuned")
    assert not list(snapshot.glob("*.safetensors"))


def test_an_export_never_lands_beside_a_stale_adapter(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="not an empty folder"):
        models.save(tiny_model(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["adapter_config.json"]
