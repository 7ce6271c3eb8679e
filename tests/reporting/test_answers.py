"""Which evaluation prompts and steps the page holds."""

import html

import pytest

import gfcr_jax as gfcr
from gfcr_jax.reporting._answers import evaluation_answers
from gfcr_jax.reporting._logs import read_logs
from tests.reporting.logs import HOSTILE, evaluated, rows, write_run


def answers_of(tmp_path, *evaluations):
    folders = [
        write_run(tmp_path / str(at), rows(0), evaluations=each) for at, each in enumerate(evaluations)
    ]
    return evaluation_answers(read_logs(folders))


def texts(prompt):
    return [[answer.text for answer in run] for run in prompt.answers]


def test_runs_are_matched_by_the_prompts_content_and_not_its_id(tmp_path):
    first = [evaluated(0, "a", "a1"), evaluated(0, [{"role": "user", "content": "b"}], "b1", prompt_id=1)]
    second = [evaluated(5, [{"content": "b", "role": "user"}], "b2"), evaluated(5, "a", "a2", prompt_id=1)]
    found = answers_of(tmp_path, first, second, None)
    assert {prompt.text: texts(prompt) for prompt in found.prompts} == {
        "a": [["a1"], ["a2"], []],
        "user: b": [["b1"], ["b2"], []],
    }


def test_problems_that_share_a_prompt_stay_apart(tmp_path):
    logged = [evaluated(step, "Play.", f"{at} at {step}", prompt_id=at) for step in (0, 5) for at in (0, 1)]
    found = answers_of(tmp_path, logged)
    assert list(map(texts, found.prompts)) == [[["0 at 0", "0 at 5"]], [["1 at 0", "1 at 5"]]]


def test_changed_verdicts_come_first_then_changed_texts_and_each_set_has_its_turn(tmp_path):
    def evaluation(step):
        for at in range(100):
            text = f"at {step}" if at == 80 else "same"
            yield evaluated(step, f"q{at}", text, prompt_id=at, correct=at == 90 and step > 50)
        yield evaluated(step, "dull", set="other")

    found = answers_of(tmp_path, [line for step in range(0, 101, 10) for line in evaluation(step)])
    assert [prompt.text for prompt in found.prompts[:4]] == ["q90", "dull", "q80", "q0"]
    assert [answer.step for answer in found.prompts[0].answers[0]] == [0, 20, 40, 60, 80, 100]
    assert [answer.verdict for answer in found.prompts[0].answers[0]] == ["wrong"] * 3 + ["correct"] * 3
    assert (len(found.prompts), found.prompts_in_all, found.steps, found.steps_in_all) == (40, 101, 6, 11)


def test_long_answers_give_a_bounded_page_that_keeps_their_ends_and_says_what_it_holds(tmp_path):
    logged = [
        evaluated(step, f"q{at}", "x" * 9000 + "THE END", prompt_id=at)
        for step in range(8)
        for at in range(50)
    ]
    folders = [write_run(tmp_path / name, rows(0), evaluations=logged) for name in "abc"]
    page = " ".join(gfcr.report(*folders).html.split())
    assert len(page) < 2_000_000
    assert "holds 40 of 50 prompts and 6 of 8 evaluations" in page
    assert page.count("THE END") == 40 * 6 * 3


def test_many_runs_get_fewer_prompts(tmp_path):
    logged = [evaluated(step, f"q{at}", "x" * 2000, prompt_id=at) for step in range(6) for at in range(30)]
    found = answers_of(tmp_path, *[logged] * 10)
    assert (len(found.prompts), found.prompts_in_all) == (17, 30)


def test_the_menu_skips_a_shared_system_prompt(tmp_path):
    found = answers_of(tmp_path, [evaluated(0, "Be brief. " * 50 + end) for end in ("Why?", "How?")])
    assert [found.label(prompt)[-11:] for prompt in found.prompts] == ["brief. Why?", "brief. How?"]


def test_damaged_and_unfinished_lines_are_skipped(tmp_path):
    folder = write_run(tmp_path / "run", rows(0), evaluations=[evaluated(0, "a", "é\ud83d", reward=None)])
    file = folder / "evaluations.jsonl"
    file.write_text(f'{{"step": 0, "se\n{file.read_text()}{{"step": 5, "se')
    (prompt,) = evaluation_answers(read_logs([folder])).prompts
    assert [(answer.text, answer.verdict) for answer in prompt.answers[0]] == [("é\ud83d", "unscored")]


def test_a_line_that_training_did_not_write_is_named(tmp_path):
    with pytest.raises(gfcr.UserError, match=r"evaluations\.jsonl of 0 has a line that training did not"):
        answers_of(tmp_path, [{"step": 0}])


def test_every_field_stays_text(tmp_path):
    logged = [evaluated(0, HOSTILE, HOSTILE, set=HOSTILE, answer=HOSTILE, length=HOSTILE)]
    page = gfcr.report(write_run(tmp_path / "run", rows(0), evaluations=logged)).html
    assert page.count("<script") == 1 and "<img" not in page
    assert html.unescape(page).count(HOSTILE) == 4
