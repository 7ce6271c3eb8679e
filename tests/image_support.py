"""Tiny tokenizers and image processors of the models that read images, and pictures to show them."""

import io
import json
import string

import numpy as np
import tokenizers
from PIL import Image

CHARACTERS = string.digits + string.ascii_lowercase + " ?=+:,.\n"
# As SmolVLM's first did, this template reads only lists of parts.
_SMOL_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def write_image_tokenizer(folder, model_type):
    """Writes a character-level tokenizer, a chat template and an image processor's settings.

    For "idefics3" a tile is 8 pixels and 4 tokens (patch 2, scale factor 2), and an image is split into at
    most 2 x 2 tiles. For Qwen's types a token is 4 x 4 pixels (patch 2, merge 2, temporal 2), and an image
    has 4 to 16 tokens. A folder with no config.json gets one that is enough for `load_tokenizer`.

    Returns:
        The ids that config.json needs, under its names for them.
    """
    if model_type in ("idefics3", "smolvlm"):
        named = {"eos": "<end_of_utterance>", "image": "<image>"}
        others = ["<fake_token_around_image>", "<global-img>"]
        others += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
        template, config = _SMOL_TEMPLATE, {"scale_factor": 2, "vision_config": {"patch_size": 2}}
        processor = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
        settings = {"image_processor_type": "Idefics3ImageProcessor"}
        settings |= {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
    else:
        named = {"eos": "<|im_end|>", "image": "<|image_pad|>", "video": "<|video_pad|>"}
        named |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
        others, template, config, processor = [], _QWEN_TEMPLATE, {}, {}
        settings = {"image_processor_type": "Qwen2VLImageProcessor"}
        settings |= {"patch_size": 2, "merge_size": 2, "temporal_patch_size": 2}
        if model_type == "qwen2_5_vl":
            settings |= {"min_pixels": 64, "max_pixels": 256}
        else:
            settings |= {"size": {"shortest_edge": 64, "longest_edge": 256}}
            settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    named |= {"pad": "<|endoftext|>", "bos": "<|im_start|>"}

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({c: i for i, c in enumerate(CHARACTERS)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens([*named.values(), *others])
    ids = {f"{name}_token_id": backend.token_to_id(token) for name, token in named.items()}

    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    special = {"eos_token": named["eos"], "pad_token": named["pad"]}
    files = {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **special},
        "chat_template.json": {"chat_template": template},
        "preprocessor_config.json": settings,
    }
    if processor:
        files["processor_config.json"] = processor
    if not (folder / "config.json").exists():
        files["config.json"] = {"model_type": model_type, **config, **ids}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return ids


def picture(seed, width=12, height=8):
    """Noise that only this seed gives."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, format="PNG", **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()
