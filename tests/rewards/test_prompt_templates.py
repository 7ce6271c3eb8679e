import pytest

from gfcr_jax import rewards


def test_math_prompt_keeps_braces_and_leaves_the_row_alone():
    text = r"Find \frac{1}{x} for {0}."
    written = rewards.math_prompt({"prompt": text})
    assert written.startswith(text)
    assert written.endswith(r"\boxed{}.")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    assert rewards.math_prompt({"prompt": chat}) == [chat[0], {"role": "user", "content": written}]
    assert chat[1]["content"] == text


@pytest.mark.parametrize(
    "instruction",
    [r"Use \boxed{}.", 'Put the answer after "####".', "End with Answer: $Answer", "Use <answer> tags."],
)
def test_math_prompt_adds_no_second_instruction(instruction):
    for prompt in (
        f"1+1? {instruction}",
        [{"role": "system", "content": instruction}, {"role": "user", "content": "?"}],
    ):
        assert rewards.math_prompt({"prompt": prompt}) == prompt


def test_math_prompt_keeps_a_final_cue_last():
    written = rewards.math_prompt({"prompt": "Question: 1+1?\nAnswer:"})
    assert r"\boxed{}" in written
    assert written.endswith("Question: 1+1?\nAnswer:")


def test_code_prompt():
    tests = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
    written = rewards.code_prompt({"prompt": "Add.", "test_list": tests})
    assert tests[0] in written
    assert tests[1] not in written
    written = rewards.code_prompt({"prompt": "Add.", "test_list": tests[:1]})
    assert "`add`" in written
    assert tests[0] not in written
    assert "standard input" in rewards.code_prompt({"prompt": "Add.", "inputs": ["1 2"], "outputs": ["3"]})


def test_a_body_can_be_scored_against_the_written_prompt(grade):
    row = {
        "prompt": 'def one():\n    """1."""\n',
        "entry_point": "one",
        "test": "def check(f): assert f() == 1",
    }
    written = rewards.code_prompt(row)
    assert '```python\ndef one():\n    """1."""\n```' in written
    assert grade(rewards.code(allow_unisolated=True), {**row, "prompt": written}, "    return 1") == [
        (1, "correct")
    ]


def test_mixed_data_gets_each_tasks_own_request():
    sums = {"prompt": "2 + 2?", "answer": "4", "test_list": None}
    program = {
        "prompt": "Add.",
        "answer": None,
        "test_list": ["assert add(1, 1) == 2", "assert add(1, 2) == 3"],
    }
    assert "boxed" in rewards.math_or_code_prompt(sums)
    assert rewards.math_or_code_prompt(program) == rewards.code_prompt(program) != program["prompt"]
