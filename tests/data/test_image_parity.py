"""Ids and pixels against transformers' own processors."""

import json

import numpy as np
import pytest
import transformers

from gfcr_jax import UserError
from gfcr_jax.data import FIRST_IMAGE_TOKEN, RolloutText, load_prompts, load_tokenizer
from tests.image_support import picture, write_image_tokenizer

IMAGE = {"type": "image"}
SIZES = [(12, 8), (8, 20), (1, 1), (3, 3), (33, 17), (16, 9), (100, 7), (17, 64)]


def text(words):
    return {"type": "text", "text": words}


def chats(sizes):
    """Pairs of messages and their pictures."""
    for seed, size in enumerate(sizes):
        yield [{"role": "user", "content": [IMAGE, text("what?")]}], [picture(seed, *size)]
    yield [{"role": "user", "content": [text("no image")]}], []
    turns = [("system", [text("look")]), ("user", [text("a "), IMAGE, text("\nb"), IMAGE])]
    turns += [("assistant", [text("c")]), ("user", [IMAGE])]
    pictures = [picture(50, *sizes[0]), picture(0, *sizes[0]), picture(50, *sizes[0])]
    yield [{"role": role, "content": content} for role, content in turns], pictures


def assert_same_as(processor, tokenizer, sizes):
    examples = list(chats(sizes))
    rows = [{"prompt": messages, "images": pictures} for messages, pictures in examples]
    prompts = load_prompts(rows, tokenizer, max_prompt_tokens=8000)
    store = prompts.images
    assert (np.diff(store.offsets) == store.grids.prod(axis=1)).all()
    for at, (messages, pictures) in enumerate(examples):
        rendered = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        theirs = processor(text=[rendered], images=[pictures] if pictures else None)
        ids = prompts.tokens[prompts.offsets[at] : prompts.offsets[at + 1]]
        assert (
            RolloutText(prompts.format, tokenizer).with_placeholders(ids).tolist() == theirs["input_ids"][0]
        )
        assert store.placeholder_id not in ids
        assert prompts.format.encode(prompts.rows([at])[0]["prompt"]) == ids.tolist()
        if not pictures:
            continue
        own = ids[ids >= FIRST_IMAGE_TOKEN] - FIRST_IMAGE_TOKEN
        pieces = np.searchsorted(store.offsets, own[np.isin(own, store.offsets)])
        assert own.tolist() == [token for p in pieces for token in range(*store.offsets[p : p + 2])]
        pixels = [store.pixels(piece) for piece in pieces]
        assert pixels[0].dtype == np.float32
        if "image_grid_thw" in theirs:
            assert (store.grids[pieces] * 2 == np.asarray(theirs["image_grid_thw"])[:, 1:]).all()
            np.testing.assert_array_equal(np.concatenate(pixels), theirs["pixel_values"])
        else:
            assert np.all(theirs["pixel_attention_mask"])
            np.testing.assert_array_equal(np.stack(pixels), theirs["pixel_values"][0])


def tiles_processor(source, tokens, options):
    processor = transformers.Idefics3Processor.from_pretrained(source, image_seq_len=tokens)
    processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(source, **options)
    return processor


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, 4),
        ({"do_image_splitting": False}, 4),
        ({"max_image_size": {"longest_edge": 4}}, 1),
        ({"max_image_size": {"longest_edge": 9}}, 4),  # as the 2.2B models' 384 is no multiple of 14
        ({"size": {"longest_edge": 27}, "resample": 2}, 4),
    ],
)
def test_tiles(tmp_path, options, tokens):
    write_image_tokenizer(tmp_path, "idefics3")
    tokenizer = load_tokenizer(tmp_path, image_options=options)
    assert_same_as(tiles_processor(tmp_path, tokens, options), tokenizer, SIZES)


@pytest.mark.parametrize("options", [{"do_resize": False}, {"size": {"longest_edge": 27}}])
def test_the_number_of_tiles_follows_from_the_size_alone(tmp_path, options):
    write_image_tokenizer(tmp_path, "smolvlm")
    ours = load_tokenizer(tmp_path, image_options=options).image_processor
    theirs = transformers.SmolVLMImageProcessorPil.from_pretrained(tmp_path, **options)
    for size in np.random.default_rng(0).integers(2, 30, (60, 2)).tolist():
        tiles = theirs([[picture(0, *size)]])["pixel_values"][0]
        assert ours.layout(*size).pieces == len(tiles)
        np.testing.assert_array_equal(ours.pixels(picture(0, *size)), tiles)


@pytest.mark.parametrize(
    ("model_type", "name", "options"),
    [
        ("qwen2_5_vl", "Qwen2_5_VLProcessor", {}),
        ("qwen3_vl", "Qwen3VLProcessor", {}),
        ("qwen3_5_moe", "Qwen3VLProcessor", {"max_pixels": 128, "min_pixels": 16}),
    ],
)
def test_qwen(tmp_path, monkeypatch, model_type, name, options):
    write_image_tokenizer(tmp_path, model_type)
    kind = getattr(transformers, name)
    monkeypatch.setattr(kind, "check_argument_for_proper_class", lambda *_: None)  # videos need torchvision
    processor = kind(
        transformers.Qwen2VLImageProcessorPil.from_pretrained(tmp_path, **options),
        transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path),
        **json.loads((tmp_path / "chat_template.json").read_text()),
    )
    assert_same_as(processor, load_tokenizer(tmp_path, image_options=options), SIZES)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("options", "tokens", "sizes"),
    [
        ({"size": {"longest_edge": 1024}}, 64, [(300, 100)]),
        ({"do_image_splitting": False, "max_image_size": {"longest_edge": 256}}, 16, [(64, 64)]),
    ],
)
def test_smolvlm(options, tokens, sizes):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    tokenizer = load_tokenizer(name, image_options=options)
    assert tokenizer.eos_ids == (49279,)
    assert_same_as(tiles_processor(name, tokens, options), tokenizer, sizes)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("qwen3_vl", {"max_pixel": 9}, "'max_pixel', which is no option.* Did you mean 'max_pixels'"),
        ("qwen3_vl", {"max_pixels": "9"}, "'max_pixels' to '9'. Give a whole number"),
        ("qwen3_vl", {"max_pixels": 16}, "min_pixels is 64, more than max_pixels"),
        ("idefics3", {"max_pixels": 9}, "'max_pixels', which is no option"),
        ("idefics3", {"do_image_splitting": "false"}, "Give True or False"),
        ("idefics3", {"max_image_size": 8}, "Give a dict such as"),
        ("idefics3", {"max_image_size": {"longest_edge": 6}}, "a multiple of 4"),
        ("idefics3", "small", "Give a dict of names"),
        ("gemma3", {"max_pixels": 9}, "'max_pixels', but the model reads only text"),
    ],
)
def test_bad_options_are_refused_by_name(tmp_path, model_type, options, message):
    write_image_tokenizer(tmp_path, model_type)
    with pytest.raises(UserError, match=message):
        load_tokenizer(tmp_path, image_options=options)


def test_the_processors_files_are_needed_only_for_images(tmp_path):
    write_image_tokenizer(tmp_path, "idefics3")
    (tmp_path / "chat_template.json").replace(tmp_path / "processor_config.json")
    (tmp_path / "preprocessor_config.json").unlink()
    tokenizer = load_tokenizer(tmp_path)
    prompts = load_prompts(["a"], tokenizer, max_prompt_tokens=99)
    assert tokenizer.spell(prompts.tokens) == "<|im_start|>user: a<end_of_utterance>\nassistant:"
    with pytest.raises(UserError, match=r"row 1: .* preprocessor_config.json"):
        load_prompts([{"prompt": "a", "image": picture(0)}], tokenizer, max_prompt_tokens=99)
