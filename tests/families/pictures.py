"""The tiny image models in `fixtures/`, and the rows that their expected values are for."""

from pathlib import Path

from tests.image_support import picture

FIXTURES = Path(__file__).parent / "fixtures"
IMAGE_TYPES = ["idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
_PARTS = [
    {"type": "image"},
    {"type": "text", "text": "and"},
    {"type": "image"},
    {"type": "text", "text": "?"},
]
ROWS = [
    {"prompt": "what?", "images": [picture(0)]},
    {"prompt": "what?", "images": [picture(1)]},
    {"prompt": "none", "images": []},
    {"prompt": [{"role": "user", "content": _PARTS}], "images": [picture(2, 8, 20), picture(0)]},
]
REPLY = [5, 17, 3, 3, 30, 8]
