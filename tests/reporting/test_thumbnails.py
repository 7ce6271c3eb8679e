import pytest

import gfcr_jax as gfcr
from tests.reporting.logs import HOSTILE, MARK, THUMBNAIL, evaluated, rollout, rows, write_run


def test_prompts_have_their_thumbnails_whichever_evaluation_logged_them(tmp_path):
    prompt = [{"role": "user", "content": f"{MARK}Which?"}]
    answers = [evaluated(step, prompt) for step in range(20)]
    answers[1]["thumbnails"] = {MARK: THUMBNAIL}
    logged = [rollout(1, prompt=prompt, thumbnails={MARK: THUMBNAIL}), rollout(1, prompt=prompt)]
    page = gfcr.report(write_run(tmp_path / "run", rows(20), logged, answers)).html
    assert page.count(f'<img src="{THUMBNAIL}"') == 2
    assert page.count("user: &lt;image 1&gt;Which?</pre>") == 2 and MARK[1:-1] not in page


@pytest.mark.parametrize(
    "thumbnails",
    [
        HOSTILE,
        [THUMBNAIL],
        {MARK: 7},
        {MARK: "https://example.invalid/a.jpg"},
        {MARK: "data:image/svg+xml;base64,AAAA"},
        {MARK: f'{THUMBNAIL}" onerror="alert(1)'},
        {MARK: THUMBNAIL + "A" * 40_000},
    ],
    ids=range(7),
)
def test_only_a_small_jpeg_gets_into_the_page(tmp_path, thumbnails):
    logged = [rollout(1, prompt=MARK, thumbnails=thumbnails)]
    answers = [evaluated(0, MARK, thumbnails=thumbnails)]
    assert "<img" not in gfcr.report(write_run(tmp_path / "run", rows(1), logged, answers)).html


def test_the_latest_groups_get_the_room(tmp_path):
    large = {MARK: THUMBNAIL + "A" * 30_000}
    logged = [
        rollout(step, prompt=MARK, prompt_id=at, thumbnails=large) for step in (1, 2) for at in range(32)
    ]
    page = gfcr.report(write_run(tmp_path / "run", rows(2), logged)).html
    latest, _, earlier = page.partition(", step 1, prompt")
    assert latest.count("<img") == 32 and 0 < earlier.count("<img") < 32
