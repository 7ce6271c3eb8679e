"""Whole completions: marks, hedges and running on. Model-written and model-labelled."""

import pytest

from gfcr_jax import rewards

NEXT = "\n\nQuestion: What is 4 + 4?\nAnswer: \\boxed{8}"
WHOLE = [
    ("所以答案是 56。", "56", 1),
    ("答案\uff1a23", "23", 1),
    ("**最终答案**\uff1a$\\frac{1}{2}$", "0.5", 1),
    ("故答案为\uff1a56个。下面验算 3 次。", "56", 1),
    ("答案是56\uff0c因为7乘8是56。", "56", 1),
    ("答\uff1a小明还有56个苹果。", "56", 1),
    ("故选\uff1aB。", "B", 1),
    ("答案\uff1a57", "56", 0),
    ("答案不是 56。", "56", 0),
    ("如果答案是 56。", "56", 0),
    ("答案是55或56。", "56", 0),
    ("答案是56还是57", "56", 0),
    ("答案是56。或者57。", "56", 0),
    ("答\uff1a至少有56个。", "56", 0),
    ("小明有56个", "56", 0),
    ("\\boxed{4}或5", "4", 0),
    ("\\boxed{4}或\\boxed{5}", "5", 0),
    ("The answer is (D) 36.", "36", 1),
    ("The answer is B and D.", "BD", 1),
    ("The answer is (H).", "H", 1),
    ("The answer is x < 0 or x > 7.", "(-\\infty,0)\\cup(7,\\infty)", 1),
    ("The answer is 0.25\\%.", "0.25", 0),
    ("The answer is 0.25\\%.", "0.0025", 1),
    (f"\\boxed{{15}}.{NEXT}", "15", 1),
    (f"\\boxed{{15}}.{NEXT}", "8", 0),
    (f" 15{NEXT}", "15", 1),
    (f"The answer is yes.{NEXT}", "yes", 1),
    (f"Question: What is 7 + 8?\nAnswer: 15{NEXT}", "15", 1),
    (f"Let me restate it.{NEXT}", "8", 1),
    ("#### 15\n\nQ: And 4 + 4?\nA: It is 8.\n#### 8", "15", 1),
    ("\\boxed{15}\n\n**Problem 2:** Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n\n### Problem\nAdd 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n[Question]Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n问题\uff1a4加4\n答案\uff1a8", "15", 1),
    ("$\\boxed{15}$.Human: Add 4 and 4.\nAssistant: \\boxed{8}", "15", 1),
    ("\\boxed{15}<|endoftext|>Add 4 and 4. \\boxed{8}", "15", 1),
    ("I cannot say.\nUser: And 3 times 3?\nAssistant: \\boxed{9}", "9", 0),
    ("Hm.</think>\\boxed{15}\nUser: 3 times 3?\nAssistant: <think>Hm.</think>\\boxed{9}", "15", 1),
    ("\\boxed{15}\nUser: 3 times 3?\nAssistant: <think>Hm.</think>\\boxed{9}", "15", 1),
    ("<think>\\boxed{3}\nQuestion: is that so? No.</think>\\boxed{4}", "4", 1),
    ("\\boxed{3}\nQuestion: is that so? No.</think>\\boxed{4}", "4", 1),
    ("\\boxed{3}. But read the question: it asks for one more. So \\boxed{4}.", "4", 1),
    ("\\boxed{4} or 5 apples", "4", 0),
    ("\\boxed{4} apples or 5 apples in total.", "4", 0),
    ("\\boxed{4} or five apples", "4", 0),
    ("\\boxed{4}, but it could also be 5.", "4", 0),
    ("\\boxed{4} or 5, depending on the count.", "4", 0),
    ("\\boxed{4} or 5 of them", "4", 0),
    ("\\boxed{4} or 5 or 6", "4", 0),
    ("\\boxed{60} or 65 miles per hour", "60", 0),
    ("Answer: 12 days, or 13 days.", "12", 0),
    ("The answer is 120 minutes, or 2 hours.", "120", 1),
    ("\\boxed{20} dollars, or 5 dollars per person.", "20", 1),
    ("So \\boxed{12} or 13 days.", "12", 0),
    ("$\\boxed{12\\text{ cm}}$ or $13\\text{ cm}$", "12", 0),
    ("\\boxed{\\$4} or \\$5", "4", 0),
    ("\\boxed{20\\%} or 25\\%", "20", 0),
    ("\\boxed{120} minutes, or 3 hours.", "120", 0),
    ("\\boxed{B} or C.", "B", 0),
    ("\\boxed{120} minutes, or 2 hours.", "120", 1),
    ("\\boxed{100} minutes (or 1.67 hours).", "100", 1),
    ("\\boxed{90} minutes, or 1 hour and 30 minutes.", "90", 1),
    ("\\boxed{2} hours, or 120 minutes.", "2", 1),
    ("\\boxed{150} cents, or $1.50.", "150", 1),
    ("\\boxed{24} eggs, or 2 dozen.", "24", 1),
    ("\\boxed{48} cookies, or 4 boxes.", "48", 1),
    ("\\boxed{12}, or 4 each.", "12", 1),
    ("\\boxed{0.25}, or 25\\%.", "0.25", 1),
    ("\\boxed{25\\%}, or 1/4.", "0.25", 1),
    ("\\boxed{4}. Alternatively, one can count them.", "4", 1),
    ("\\boxed{4}.\n\nAlternatively, 2 pairs make the same total.", "4", 1),
    ("\\boxed{4} students have 2 or 3 pets.", "4", 1),
    ("\\boxed{12}, 13 or 14.", "12", 0),
    ("\\boxed{4} or about 5 apples", "4", 0),
    ("\\boxed{4} or x = 5", "4", 0),
    ("\\boxed{4.8}, or about 5 apples.", "4.8", 1),
    ("\\boxed{118}, or roughly 120.", "118", 1),
    ("\\boxed{118} minutes, or about 2 hours.", "118", 1),
    ("\\boxed{\\frac{2}{3}}, or approximately 67\\%.", "2/3", 1),
    ("\\boxed{500} days, or about 16 months.", "500", 1),
    ("4 or \\boxed{5} apples", "5", 0),
    ("It is either 4 apples or $\\boxed{5}$ apples.", "5", 0),
    ("That is 2 hours or \\boxed{120} minutes.", "120", 1),
    ("That is 4 boxes or \\boxed{48}.", "48", 1),
    ("That is 2 dozen or \\boxed{24} eggs.", "24", 1),
    ("It is 0.25 or $\\boxed{25}\\%$.", "25", 1),
    ("It is 0.33 or \\boxed{\\frac13}.", "1/3", 1),
    ("It is 4 times 5 or \\boxed{20}.", "20", 1),
    ("So $y=\\boxed{1}$ and $x=\\boxed{2}$.", "(1,2)", 0),
    ("So $y=\\boxed{1}$ and $x=\\boxed{2}$.", "(2,1)", 1),
    ("So $y=\\boxed{1}$ and $x=\\boxed{2}$.", "x=2, y=1", 1),
    ("So $a=\\boxed{1}$ and $b=\\boxed{2}$.", "1, 2", 1),
    ("So $x=\\boxed{2}$, $y=\\boxed{2}$.", "(2,2)", 1),
    ("The correct option is (B).", "B", 1),
    ("The correct choice is **C**.", "B", 0),
    ("The answer is 36. So the correct option is (D).", "36", 1),
    ("The incorrect option is (B).", "B", 0),
    ("The answer is B. So the correct option is the second one.", "B", 1),
    ("\\boxed{15}\n\nInput: Add 4 and 4.\nOutput: \\boxed{8}", "8", 0),
    ("\\boxed{12} or fifteen", "12", 0),
    ("\\boxed{12} and/or 13", "12", 0),
    ("\\boxed{0.5}, or one-half.", "0.5", 1),
    ("\\boxed{B} or \\boxed{D}", "BD", 0),
    ("\\boxed{B} and \\boxed{D}", "BD", 1),
    ("The correct answers are B and D.", "BD", 1),
    ("正确的选项是C。", "C", 1),
    ("故填\uff1a56。", "56", 1),
    ("\\boxed{15}</s>Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}<end_of_turn>Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\[\\boxed{15}\\]Human: Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n\nExample 2: Add 4 and 4. \\boxed{8}", "15", 1),
    ("\\boxed{15}\n\nFollow-up question: Add 4 and 4. \\boxed{8}", "15", 1),
]


def score(completion, gold, prompt=None):
    return rewards.math(timeout=60)([prompt], [completion], answer=[gold])[0]


@pytest.mark.parametrize(("completion", "gold", "expected"), WHOLE)
def test_whole_completion(completion, gold, expected):
    assert score(completion, gold) == expected


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("User: 6 times 9?\nAssistant: <think>\n", True),
        ("<|im_start|>assistant\n<think>\nOkay, so", True),
        ("<\uff5cAssistant\uff5c><think>", True),
        ("6 times 9? <think>", True),
        ("Reason in <think> </think> tags.\n6 times 9?\n<think>", True),
        ([{"role": "user", "content": "6 times 9?"}, {"role": "assistant", "content": "<think>So"}], True),
        ("Assistant: <think>\n\n</think>\n\n", False),
        ("Reason in <think> tags. 6 times 9?", False),
        ([{"role": "user", "content": "6 times 9?\n<think>"}], False),
    ],
)
def test_a_guess_in_reasoning_that_the_prompt_opened_is_no_answer(prompt, is_open):
    cut_off = "Perhaps \\boxed{54}. I doubt that, so let me start again from"
    assert score(cut_off, "54", prompt) == (not is_open)
    assert rewards.answer_marked(prompts=[prompt], completions=[cut_off]) == [not is_open]
    assert score("Six nines.</think>\\boxed{54}", "54", prompt) == 1


@pytest.mark.parametrize("gold", [None, "", float("nan"), []])
def test_a_row_of_another_task_is_unscored_whatever_the_completion(gold):
    assert score("\\boxed{1}", gold) is None
    assert score("Hmm", gold, "<think>") is None
