"""Models and data that carry code. All it would do is create an empty file, which must never appear."""

import json
import pickle
import shutil
import sys
import types
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gfcr_jax import UserError, models, quickstart
from gfcr_jax.data import load_prompts, load_tokenizer, read_rows


@pytest.fixture
def marker(tmp_path):
    path = tmp_path / "marker"
    yield path
    assert not path.exists()


@pytest.fixture
def pickled(marker):
    class Touch:
        def __reduce__(self):
            return Path.touch, (marker,)

    payload = pickle.dumps(Touch())
    pickle.loads(payload)
    marker.unlink()  # It fails unless the payload works.
    return payload


@pytest.fixture
def script(marker):
    return f"open({str(marker)!r}, 'w').close()\n"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(quickstart.MODEL, tmp_path / "model")


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def index(model, file_name):
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"weight": file_name}}))


def test_pickled_weights_are_refused(model, pickled):
    (model / "model.safetensors").unlink()
    (model / "pytorch_model.bin").write_bytes(pickled)
    with pytest.raises(UserError, match=r"has no model.safetensors.*Pickled weights"):
        models.load(model)
    index(model, "pytorch_model.bin")
    with pytest.raises(UserError, match=r"names 'pytorch_model.bin'.*Pickled weights"):
        models.load(model)
    (model / "model.safetensors").write_bytes(pickled)
    with pytest.raises(UserError, match="not a whole safetensors file"):
        models.load(model)


@pytest.mark.parametrize("name", ["../other.safetensors", "{outside}/other.safetensors", None, ["a"]])
def test_an_index_cannot_name_a_file_outside_its_folder(name, model, tmp_path):
    (model / "model.safetensors").rename(tmp_path / "other.safetensors")
    index(model, name.format(outside=tmp_path) if isinstance(name, str) else name)
    with pytest.raises(UserError, match="not a file in the model's folder"):
        models.load(model)


def test_a_models_own_classes_are_not_imported_or_exported(model, script, tmp_path):
    (model / "own.py").write_text(script)
    edit(model / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    models.save(models.load(model), tmp_path / "exported", source=model)
    assert not list((tmp_path / "exported").glob("*.py"))
    assert "auto_map" not in (tmp_path / "exported" / "config.json").read_text()
    edit(model / "config.json", model_type="own")
    with pytest.raises(UserError, match="'own'"):
        models.load(model)


@pytest.mark.slow  # AutoTokenizer imports PyTorch
def test_a_tokenizers_own_class_is_not_imported(model, script):
    (model / "own.py").write_text(script)
    edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]})
    assert load_tokenizer(model).encode("12") == load_tokenizer(quickstart.MODEL).encode("12")
    edit(model / "tokenizer_config.json", tokenizer_class="Tokenizer")
    edit(model / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(UserError, match="cannot load the tokenizer"):
        load_tokenizer(model)


@pytest.mark.parametrize(
    "reach",
    [
        "cycler.__init__.__globals__.__builtins__.open",
        "raise_exception.__globals__['__builtins__']['open']",
        "(lipsum | attr('__globals__'))['__builtins__']['open']",
    ],
)
def test_a_chat_template_stays_in_the_sandbox(reach, model, marker):
    edit(model / "tokenizer_config.json", chat_template=f"{{{{ {reach}({str(marker)!r}, 'w') }}}}")
    with pytest.raises(UserError, match=r"row 1: the model's chat template .*unsafe"):
        load_prompts(["12"], load_tokenizer(model), max_prompt_tokens=48)


def test_a_pickle_is_not_a_data_file(pickled, tmp_path):
    (tmp_path / "rows.pkl").write_bytes(pickled)
    with pytest.raises(UserError, match=r"rows\.pkl: this is a Python pickle"):
        list(read_rows(tmp_path / "rows.pkl"))


def test_pickled_and_extension_typed_columns_stay_bytes(pickled, tmp_path):
    extension = {"ARROW:extension:name": "arrow.py_extension_type", "ARROW:extension:metadata": pickled}
    schema = pa.schema(
        [("prompt", pa.string()), ("blob", pa.binary()), pa.field("typed", pa.binary(), metadata=extension)]
    )
    row = {"prompt": "12", "answer": None, "blob": pickled, "typed": pickled}
    pq.write_table(pa.Table.from_pylist([row], schema), tmp_path / "a.parquet")
    prompts = load_prompts(tmp_path / "a.parquet", load_tokenizer(quickstart.MODEL), max_prompt_tokens=48)
    assert prompts.rows([0]) == [row]


def test_a_cell_written_as_python_is_not_evaluated(script):
    with pytest.raises(UserError, match="not valid JSON"):
        list(read_rows([f"[{{'role': 'user', 'content': {script.strip()}}}]"]))


def test_a_data_sets_loading_script_is_refused(script, tmp_path):
    (folder := tmp_path / "sums").mkdir()
    (folder / "sums.py").write_text(script)
    with pytest.raises(UserError, match=r"has a loading script, sums\.py"):
        list(read_rows(folder))
    with pytest.raises(UserError, match="there are no rows"):
        list(read_rows(folder / "sums.py"))


def test_a_datasets_library_that_runs_scripts_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(__version__="2.21.0"))
    with pytest.raises(UserError, match="pip install 'datasets>=4'"):
        list(read_rows("owner/sums"))


def test_a_folder_named_pandas_is_not_the_librarys_reader_of_pickles(pickled, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.pkl").write_bytes(pickled)
    (tmp_path / "pandas").mkdir()
    (tmp_path / "pandas" / "train.jsonl").write_text('{"prompt": "q"}\n')
    assert list(read_rows("pandas")) == [{"prompt": "q", "answer": None}]
