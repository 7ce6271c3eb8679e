import base64
import io
import json
import wave
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gfcr_jax import UserError
from gfcr_jax.data import load_prompts, load_tokenizer, read_rows
from tests.data import byte_tokenizer
from tests.image_support import write_image_tokenizer

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
TEXT = {"type": "text", "text": "q"}


def chat(*parts, **more):
    return [{"role": "user", "content": list(parts), **more}]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Loads rows for a model that reads only text, or else for one that reads images."""
    folder = tmp_path_factory.mktemp("models")
    byte_tokenizer.save(folder / "text", byte_tokenizer.backend(), chat_template="{{ messages[0].content }}")
    write_image_tokenizer(folder / "images", "qwen3_5")
    tokenizers = {name: load_tokenizer(folder / name) for name in ("text", "images")}
    return lambda rows, reads="text": load_prompts(rows, tokenizers[reads], max_prompt_tokens=99)


@pytest.mark.parametrize(
    ("column", "value", "kind"),
    [
        ("image", {"bytes": PNG, "path": None}, "an image"),
        ("images", np.array([{"bytes": None, "path": "0001"}]), "an image"),
        ("images", [{"image": "file:///data/1"}], "an image"),
        ("images", "['a/1.jpg', 'a/2.jpg']", "an image"),
        ("image", str({"bytes": PNG * 999, "path": None}), "an image"),
        ("image_1", base64.b64encode(PNG).decode(), "an image"),
        ("Image URL", "https://example.com/1", "an image"),
        ("imagePath", Path("figures/1"), "an image"),
        ("question_img", "Screen Shot 1.PNG", "an image"),
        ("picture", "data:image/png;base64,AAAA", "an image"),
        ("file_name", "train/1.jpeg", "an image"),
        ("pixel_values", np.zeros((2, 2, 3)), "an image"),
        ("imgname", "1.png", "an image"),
        ("context", "data:image/png;base64,AAAA", "an image"),
        ("media", ["1.png"], "an image"),
        ("frames", ["1/0.jpg", "1/1.jpg"], "an image"),
        ("attachment", PNG, "an image"),
        ("multi_modal_data", {"image": ["1.png"]}, "an image"),
        ("messages", chat({"type": "image"}, TEXT), "an image"),
        ("recording", {"array": np.zeros(4), "sampling_rate": 16000}, "audio"),
        ("audios", ["1.wav"], "audio"),
        ("videos", [{"video": "1.mp4", "fps": 1}], "a video"),
    ],
)
def test_a_column_of_media_is_refused_at_its_first_filled_row(load, column, value, kind):
    rows = [{"question": "q", column: None}, {"question": "q", column: value}]
    with pytest.raises(UserError, match=f"row 2: the column '{column}' holds .*{kind}.* Leave out such rows"):
        load(rows)
    with pytest.raises(UserError, match="row 2: "):  # none of these is a whole image in an image column
        load(rows, "images")


@pytest.mark.parametrize(
    "columns",
    [
        *({"images": empty} for empty in (None, "", "[]", [], [None], float("nan"), np.array([]))),
        {"image": {"bytes": None, "path": None}},
        {"image": "python:3.11-slim", "docker_image": "docker://ghcr.io/owner/name:latest"},
        {"image": "A cat on a mat.", "video": "no", "figure": "[asy]draw((0,0)--(1,1));[/asy]"},
        {"image_description": "The chart that we saved earlier as plot.png"},
        {"has_image": False, "num_images": 0, "image_id": 7, "image_size": [640, 480]},
        {"answer": "cat.png", "url": "https://example.com/1", "file_name": "main.py"},
        {"tests": [{"image": "a.png"}], "arguments": {"image": [[1] * 9] * 9}, "meta": {"type": "video"}},
        {"media": "radio", "frames": [1, 2], "imgname": "", "cases": ["data:image/png;base64,AAAA"]},
        {"blob": b"\0\1", "when": np.datetime64("2024"), "scalar": np.array(None)},
        {"prompt": chat(TEXT | {"image": None, "image_url": None}, images=[])},
    ],
)
def test_what_only_sounds_like_media_is_read(load, columns):
    rows = [{"question": "q", **columns}]
    assert len(list(read_rows(rows))) == 1
    assert load(rows, "images").images is None and load(rows, "images").fingerprint == load(rows).fingerprint


@pytest.mark.parametrize(
    "prompt",
    [
        chat({"type": "image", "text": ""}, TEXT),
        chat({"type": "image_url", "image_url": {"url": "https://example.com/1"}}, TEXT),
        chat(TEXT | {"image": "1.png"}),
        chat({"type": "input_audio", "input_audio": {"data": "AAAA"}, "text": ""}),
        chat({"type": "video", "video": "1.mp4"}),
        [{"role": "user", "content": "q", "images": ["1.png"]}],
        [{"from": "human", "value": "q", "image": "1.png"}],
    ],
)
def test_media_in_a_message_is_refused(load, prompt):
    for cell in (prompt, json.dumps(prompt)):
        with pytest.raises(UserError, match=r"row 1: .* more than text: .* Leave out such rows"):
            load([{"prompt": cell}])


def test_verl_s_parquet_is_refused_for_a_text_model_and_may_be_scored(load, tmp_path):
    row = {"prompt": [{"role": "user", "content": "<image>q"}], "images": [{"bytes": PNG, "path": None}]}
    pq.write_table(pa.Table.from_pylist([row]), path := tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"a.parquet, row 1: the column 'images'"):
        load(path)
    assert next(read_rows(path, require_prompt=False))["images"] == row["images"]


def test_a_pillow_image_is_refused_under_any_name():
    image = pytest.importorskip("PIL.Image").new("RGB", (2, 2))
    for value in (image, [None, image], {"views": [image]}):
        with pytest.raises(UserError, match=r"row 1: the column 'scan' .* an image"):
            list(read_rows([{"prompt": "q", "scan": value}]))


def test_a_data_set_s_audio_is_refused_with_or_without_its_codec():
    datasets = pytest.importorskip("datasets")
    with wave.open(content := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    columns = {"prompt": ["q", "q"], "audio": [None, {"bytes": content.getvalue(), "path": "a.wav"}]}
    with pytest.raises(UserError, match=r"row 2: .*audio.* Leave out such rows"):
        list(read_rows(datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio())))
