import pytest

from gfcr_jax.replay._novelty import Novelty
from tests.support import NUMERALS, ListRows, make_host


def user(text):
    return {"role": "user", "content": text}


HELD_OUT = ["What is 2 + 2?", [{"role": "system", "content": "Be brief."}, user("Solve: x - 7 = 1. Box it.")]]
HELD_OUT.append("\u4e8c\u52a0\u4e8c\u7b49\u4e8e\u51e0\u3002")  # Chinese has no spaces between words


@pytest.mark.parametrize(
    ("prompt", "refusal"),
    [
        ("What is 2 + 2?", "held_out"),
        ("  what IS \uff12+2 ", "held_out"),
        ("Think first. What is 2 + 2? Box it.", "held_out"),
        ([user("What is 2 + 2?"), {"role": "assistant", "content": "4"}, user("And 9 + 9?")], "held_out"),
        ("x - 7 = 1", "held_out"),
        ("\u8bf7\u95ee\u4e8c\u52a0\u4e8c\u7b49\u4e8e\u51e0", "held_out"),
        ("\u4e8c\u52a0\u4e09\u7b49\u4e8e\u51e0", None),
        ([user("what is 3+3")], "in_data"),
        ("What is 2 + 23?", None),
        ("What is 2 - 2?", None),
        ([{"role": "system", "content": "Be brief."}, user("Solve: x - 8 = 1. Box it.")], None),
    ],
)
def test_a_held_out_prompt_is_known_in_any_wrapping(prompt, refusal):
    host = make_host(ListRows([{"prompt": "What is 3 + 3?"}]), NUMERALS, held_out=lambda: HELD_OUT)
    assert Novelty(host).refusal(prompt) == refusal
