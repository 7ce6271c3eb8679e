"""Rows with images, in the forms that people have them."""

import base64
import concurrent.futures
import csv
import io
import json
import os
import pickle
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from gfcr_jax import UserError, cli
from gfcr_jax.data import FIRST_IMAGE_TOKEN, load_prompts, load_tokenizer, overlap, read_rows
from gfcr_jax.data._images import store
from gfcr_jax.data._readers.sources import source_folder
from tests.image_support import encoded, picture, write_image_tokenizer

IMAGE, TEXT = {"type": "image"}, {"type": "text", "text": "q"}
PNG = encoded(picture(0))
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    write_image_tokenizer(folder := tmp_path_factory.mktemp("model"), "qwen3_vl")
    tokenizer = load_tokenizer(folder)
    return lambda source, **options: load_prompts(source, tokenizer, **{"max_prompt_tokens": 99} | options)


@pytest.fixture
def is_usual(load, tmp_path, monkeypatch):
    """Whether the first prompt is picture 0 and then "q". That picture is also in the file a.png."""
    (tmp_path / "a.png").write_bytes(PNG)
    monkeypatch.chdir(tmp_path)
    usual = load([{"prompt": "q", "image": picture(0)}])
    return lambda prompts: (
        prompts.tokens[: prompts.offsets[1]].tolist() == usual.tokens.tolist()
        and prompts.images.key(0) == usual.images.key(0)
        and (prompts.images.pixels(0) == usual.images.pixels(0)).all()
        and b"PNG" not in bytes(prompts._pickled_rows)
        and len(json.dumps(prompts.rows([0]))) < 400
    )


@pytest.mark.parametrize(
    "row",
    [
        *({"prompt": "q", "image": each} for each in (PNG, "a.png", URL, URL.partition(",")[2], [PNG])),
        {"prompt": "q", "image": io.BytesIO(PNG), "image_path": "a.png"},
        {
            "prompt": "q",
            "Image": encoded(picture(0), "BMP"),
            "file_name": "b.png",
            "image_url": "https://a.b/c",
        },
        {"prompt": user("q"), "images": [None, {"bytes": None, "path": "a.png"}]},
        {"prompt": user("<image>q"), "images": np.array([{"bytes": PNG, "path": "gone.png"}])},
        {"prompt": user("<image>q"), "images": [{"image": "file://a.png"}]},
        {"prompt": user([IMAGE | {"text": None}, TEXT | {"image": None}]), "images": [picture(0)]},
        *({"prompt": user([IMAGE | part, TEXT])} for part in ({"image": picture(0)}, {"path": "a.png"})),
        {"prompt": user([{"type": "image_url", "image_url": {"url": URL}}, TEXT])},
        {"prompt": json.dumps(user([IMAGE | {"image": "a.png"}, TEXT]))},
        {"messages": [*user([IMAGE | {"image": PNG}, TEXT]), {"role": "assistant", "content": "a"}]},
        {"conversations": [{"from": "human", "value": "<image>q"}], "image": "a.png"},
    ],
)
def test_every_form_gives_the_same_prompt(load, is_usual, row):
    assert is_usual(load([row, {"prompt": "only text"}]))
    assert is_usual(load(read_rows([row])))


def test_a_row_s_reference_serves_as_an_image(load, is_usual):
    (row,) = read_rows([{"prompt": "other", "image": PNG}])
    assert is_usual(load([{"prompt": "q", "image": row["image"]}]))


def test_files_hold_bytes_or_paths_that_are_relative_to_them(load, is_usual, tmp_path, write):
    (folder := tmp_path / "data").mkdir()
    (tmp_path / "a.png").rename(folder / "no suffix")
    rows = [{"prompt": user("<image>q"), "images": [{"bytes": PNG, "path": None}]}]
    pq.write_table(
        pa.Table.from_pylist([*rows, {"prompt": user("text"), "images": []}]), folder / "a.parquet"
    )
    write("data/a.jsonl", [{"prompt": "q", "image": "no suffix"}, {"prompt": "text"}])
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "images"), ("q", ["no suffix"]), ("text", "")])
    for name in ("a.parquet", "a.jsonl", "a.csv"):
        assert is_usual(prompts := load(folder / name)) and len(prompts) == 2
    assert source_folder(f"{folder}@train") == source_folder(folder) == folder


def test_a_parquet_column_of_images_is_never_in_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("gfcr_jax.data._readers.parquet._MANY_FILES_BYTES", 2**17)
    rows = [{"prompt": "q", "image": encoded(picture(seed, 128, 128))} for seed in range(100)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", write_batch_size=4)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() - before for _ in read_rows(path)) < path.stat().st_size


def test_a_data_set_is_read_undecoded_and_left_as_it_was(load, is_usual):
    datasets = pytest.importorskip("datasets")
    for column, feature, cells in (
        ("image", datasets.Image(), [{"bytes": each, "path": None} for each in (PNG, PNG[:99])]),
        (
            "images",
            datasets.List(datasets.Image()),
            [[{"bytes": each, "path": None}] for each in (PNG, PNG[:99])],
        ),
    ):
        rows = datasets.Dataset.from_dict({"prompt": ["q", "q"], column: cells}).cast_column(column, feature)
        assert is_usual(load(rows.select([0])))
        for source in (rows, rows.to_iterable_dataset()):
            with pytest.raises(UserError, match=r"row 2: the image is damaged"):
                load(source)
            assert "PIL" in repr(next(iter(source))[column])


@pytest.mark.parametrize(
    "template",
    [
        lambda row: row["prompt"],
        lambda row: row["question"],
        lambda row: user([IMAGE, TEXT]),
        lambda row: user([IMAGE, {"type": "text", "text": row["prompt"]}]),
        lambda row: user([IMAGE | {"image": row["image"]}, TEXT]),
        lambda row: user([IMAGE | {"image": row["image"]}, {"type": "text", "text": row["prompt"]}]),
    ],
)
def test_a_template_keeps_the_image(load, is_usual, template):
    assert is_usual(load([{"question": "q", "image": PNG}], template=template))


def test_a_template_may_pick_among_the_row_s_images_or_add_its_own(load, is_usual):
    def showing(image):
        return lambda row: user([IMAGE | {"image": image(row)}, {"type": "text", "text": row["prompt"]}])

    def tokens(images, **options):
        return load([{"prompt": "q", "images": images}], **options).tokens.tolist()

    both = [picture(1, 8, 16), PNG]
    assert is_usual(load([{"prompt": "q", "images": both}], template=showing(lambda row: row["images"][1])))
    assert tokens([PNG], template=showing(lambda row: both[0])) == tokens(both)


@pytest.mark.parametrize("lost", ["0002", "sub/gone", "A cat on a mat."])
def test_a_lost_file_among_images_is_never_taken_for_a_caption(load, lost):
    rows = [{"prompt": "q", "image": each} for each in (PNG, lost)]
    with pytest.raises(UserError, match=f"row 2: there is no image file {lost!r}"):
        load(rows)
    with pytest.raises(UserError, match=f"row 1 has {lost!r}, which is no image"):
        load(rows[::-1])


def test_a_second_picture_in_another_column_is_refused(load, write):
    other = str(write("b.png", encoded(picture(1))))
    with pytest.raises(UserError, match="'reference_image' holds an image"):
        load([{"prompt": "q", "image": PNG, "reference_image": other}])


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "there is no image file 'gone.png' in /"),
        ({"image": "Screenshot 2024-01-02 at 10.00.00 AM.png"}, "there is no image file"),
        ({"image": "gone.ppm"}, "there is no image file"),
        ({"image": b""}, "is damaged"),
        ({"image": {"bytes": b"", "path": None}}, "is damaged"),
        ({"image": encoded(Image.new("F", (8, 8), 0.5), "TIFF")}, "floating-point pixels"),
        ({"image": {"bytes": PNG, "resized_height": 8}}, "sets its own resized_height"),
        ({"prompt": user([IMAGE | {"image": PNG, "max_pixels": 64}, TEXT])}, "sets its own max_pixels"),
        ({"image": "https://example.invalid/a.png"}, "is a URL.* Download it"),
        ({"image": b"not an image"}, "is damaged, or is none of PNG"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"}, "is none of PNG"),
        ({"image": PNG[:-60]}, "damaged or cut short"),
        ({"image": encoded(picture(0, 64, 64), "JPEG")[:-99]}, "damaged or cut short"),
        ({"image": URL[:-3]}, "base64 is damaged"),
        ({"image": png_header(9000, 9000)}, "of 9,000 x 9,000, is over the limit of 67,108,864 pixels"),
        ({"image": png_header(10**6, 10**6)}, "over the limit of 67,108,864 pixels"),
        ({"image": picture(0, 500, 2)}, "cannot read an image of 500 x 2"),
        ({"image": np.zeros((8, 8, 3))}, "an image is given as list. Give a PIL picture"),
        ({"image": PNG, "images": [picture(1)]}, "`image` and `images` differ"),
        ({"image": PNG, "image_2": "b.png"}, "'image_2' holds an image"),
        ({"image": PNG, "mask": PNG}, "'mask' holds an image"),
        ({"figure": "a.png"}, "'figure' holds an image.* a column `image` or `images`"),
        ({"image": PNG, "audio": "a.wav"}, "holds more than text: audio"),
        ({"prompt": user([IMAGE, {"type": "video"}]), "image": PNG}, "more than text: a video"),
        ({"prompt": "<image><image>q", "images": [PNG]}, "2 place.* has 1"),
        ({"prompt": user([IMAGE, TEXT]), "images": [PNG, PNG]}, "1 place.* has 2"),
        ({"prompt": user([IMAGE | {"image": PNG}]), "image": picture(1)}, "0 place.* has 1"),
        ({"prompt": "<image>q", "images": []}, "1 place.* has 0"),
        ({"prompt": user([IMAGE, TEXT])}, "1 place.* has 0"),
        ({"prompt": "<|image_pad|>", "image": PNG}, "the model's own placeholder"),
        ({"prompt": "<|image_pad|>"}, "the model's own placeholder"),
        ({"prompt": f"<image:{'0' * 32}>"}, "that its data does not hold"),
        ({"prompt": "<|im_start|>user\nq", "image": PNG}, "write <image> in it"),
        ({"prompt": [{"role": "system", "content": "q"}], "image": PNG}, "no user message"),
    ],
)
def test_mistakes_name_their_row(load, row, message):
    with pytest.raises(UserError, match=f"the list, row 2: .*{message}"):
        load([{"prompt": "fine"}, {"prompt": "q"} | row])


def test_a_pipe_is_no_image(load, tmp_path):
    os.mkfifo(pipe := tmp_path / "a.png")
    with pytest.raises(UserError, match="no image file"):
        load([{"prompt": "q", "image": pipe}])


def test_in_data_with_no_images_the_tag_is_text():
    assert next(read_rows(["What does <image> do in SVG?"]))["prompt"] == "What does <image> do in SVG?"


def test_pictures_are_as_a_viewer_shows_them(load):
    (exif := Image.Exif())[0x0112] = 6  # turned a quarter clockwise
    palette = Image.new("P", (8, 8), 1)
    palette.putpalette([0, 0, 0, 9, 8, 7])
    white = Image.new("RGB", (8, 8), "white")
    for content, shown in [
        (encoded(picture(0), exif=exif), picture(0).rotate(-90, expand=True)),
        (encoded(Image.new("RGBA", (8, 8), (1, 2, 3, 0))), white),
        (encoded(palette, transparency=1), white),
        (encoded(palette, "GIF"), Image.new("RGB", (8, 8), (9, 8, 7))),
        (encoded(Image.new("I;16", (8, 8), 0x8000)), Image.new("RGB", (8, 8), (128,) * 3)),
    ]:
        (row,) = load([{"prompt": "q", "image": content}]).rows([0])
        np.testing.assert_array_equal(row["image"].open(), shown)


def test_rows_are_the_same_only_with_the_same_pixels(load):
    def rows(*pairs):
        return [{"prompt": prompt, "image": image} for prompt, image in pairs]

    training = load(rows(("q", picture(1)), ("q", picture(0)), ("q", PNG), ("other", PNG)))
    assert (len(training), training.num_duplicates, training.num_conflicts) == (3, 1, 0)
    assert training.images.offsets.tolist() == [0, 6, 12] and training.images.grids.tolist() == [[2, 3]] * 2
    assert training.without([0]).images is training.images
    held_out = load(rows(("<image>\nq", PNG), ("other", picture(2))))
    assert overlap(training, [held_out]) == [([1], 1)]
    assert held_out.images.key(0) == training.images.key(1) != training.images.key(0)
    fingerprints = [load(rows(("q", image))).fingerprint for image in (PNG, picture(0), picture(1))]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_keys_differ_by_tile_and_by_setting(tmp_path):
    write_image_tokenizer(tmp_path, "idefics3")
    keys = []
    for options in ({}, {"resample": 0}):
        tokenizer = load_tokenizer(tmp_path, image_options=options)
        images = load_prompts([{"prompt": "q", "image": PNG}], tokenizer, max_prompt_tokens=99).images
        keys += map(images.key, range(len(images)))
    assert len(set(keys)) == 10


def test_an_overlong_row_s_image_gets_no_ids(load):
    rows = [{"prompt": "q", "image": picture(1, 64, 64)}, {"prompt": "q", "image": PNG}]
    prompts = load(rows, max_prompt_tokens=30)
    assert prompts.images.grids.tolist() == [[2, 3]] and prompts.tokens.max() == FIRST_IMAGE_TOKEN + 5
    with pytest.raises(UserError, match=r"row 1: .* data.image_options"):
        load(rows, max_prompt_tokens=30, overlong="error")


def test_ids_stay_within_32_bits(load, monkeypatch):
    monkeypatch.setattr(store, "_MOST_IMAGE_TOKENS", 11)
    with pytest.raises(UserError, match="over the limit of 11 tokens in all"):
        load([{"prompt": "q", "images": [picture(0), picture(1)]}])


def test_a_file_that_goes_or_changes_is_named_with_its_row(load, write):
    image = write("a.png", PNG)
    images = load(write("a.jsonl", [{"prompt": "text"}, {"prompt": "q", "image": "a.png"}])).images
    for damage in (lambda: image.write_bytes(encoded(picture(1))), image.unlink):
        damage()
        with pytest.raises(UserError, match=r"a.jsonl, line 2: the image .*a.png has gone or changed"):
            images.pixels(0)


def test_threads_share_a_store_that_keeps_few_images(load):
    images = load([{"prompt": "q", "image": picture(seed)} for seed in range(8)]).images
    alone = [images.pixels(piece) for piece in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(images.pixels, [*range(8)] * 5)), alone * 5)
    assert len(images._recent) == 2


def test_a_row_pickles_as_text(load):
    (row,) = load([{"prompt": "q", "images": [PNG]}]).rows([0])
    assert pickle.loads(pickle.dumps(row)) == row and len(pickle.dumps(row)) < 300


def test_gfcr_data_prints_rows_that_load_again(load, is_usual, write, capsys):
    other = f"data:image/png;base64,{base64.b64encode(encoded(picture(1))).decode()}"
    cli.main(["data", str(write("a.jsonl", [{"question": "q", "image": each} for each in ("a.png", other)]))])
    by_path, inline = map(json.loads, capsys.readouterr().out.splitlines())
    assert inline["prompt"] == user([IMAGE | {"image": "<12 x 8 pixels>"}, TEXT])
    assert by_path["image"].endswith("/a.png") and is_usual(load([by_path]))
    with pytest.raises(UserError, match="no image file"):
        load([inline])
