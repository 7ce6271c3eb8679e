"""The page in headless Chromium, offline."""

import shutil

import pytest

import gfcr_jax as gfcr
from tests.reporting.logs import HOSTILE, MARK, THUMBNAIL, config, evaluated, part, rollout, rows, write_run

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    logged = [
        rollout(5, (HOSTILE, "sampled", 4), prompt=[{"role": "user", "content": f"Echo {HOSTILE}"}]),
        rollout(9, ("older", "sampled", 2), ("newer", "sampled", 8), correct=False, reward=None),
        rollout(9, ("call", "sampled", 8), ("result", "environment", 8), forked_from=4),
    ]
    named = {f"groups/dropped/{HOSTILE}": 1, f"rewards/{HOSTILE}/mean": 1}
    metrics = rows(20, lambda step: named, lambda step: {"accuracy": 0.5})
    answers = [
        evaluated(0, HOSTILE, HOSTILE),
        evaluated(0, "2 + 2", "five", prompt_id=1),
        evaluated(20, HOSTILE, HOSTILE),
        evaluated(20, "2 + 2", "four", prompt_id=1, correct=True),
    ]
    one, other = (
        config(part("april", oversample=n), note=t) for n, t in ((2, "plain"), (4, "<i>marked</i>"))
    )
    illustrated = rollout(3, prompt=f"{MARK}a question", thumbnails={MARK: THUMBNAIL})
    first = write_run(folder / "<b>first", metrics, logged, answers, one)
    second = write_run(folder / "second", rows(12), [illustrated], [evaluated(0, "2 + 2", "4")], other)
    return gfcr.report(first, second)


@pytest.fixture(params=["file", "notebook"])
def page(request, report, tmp_path):
    """Afterwards, nothing may have been logged to the console or asked of the network."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    file, noticed = tmp_path / "page.html", []
    file.write_text(report.html if request.param == "file" else report._repr_html_())
    with playwright.sync_playwright() as driver:
        no_hosts = "--host-resolver-rules=MAP * ~NOTFOUND"
        tab = driver.chromium.launch(executable_path=chromium, args=[no_hosts]).new_page(offline=True)
        tab.on("console", lambda message: noticed.append(message.text))
        tab.on("pageerror", lambda error: noticed.append(error.message))
        tab.on("request", lambda asked: noticed.append(asked.url))
        tab.goto(file.as_uri())
        tab.frames[-1].wait_for_load_state()
        yield tab.frames[-1]
    assert noticed == [file.as_uri()]


def test_the_plots_show_and_html_stays_text(page):
    widths = page.evaluate("[...document.querySelectorAll('figure svg')].map(svg => svg.getBBox().width)")
    assert len(widths) == 14 and all(widths)
    assert f"rewards/{HOSTILE}/mean" in page.locator("figcaption").all_text_contents()
    assert page.evaluate("window.ran") is None
    assert HOSTILE in page.locator(".rollout pre").all_text_contents()
    assert f"user: Echo {HOSTILE}" in page.locator(".prompt").all_text_contents()
    assert "<b>first" in page.locator("#runs").text_content()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [12]


def test_the_filters_find_marked_tokens(page):
    def shown():
        return page.locator(".rollout:visible pre").all_text_contents()

    assert page.locator("#count").text_content() == "4 shown"
    page.select_option("#kind", label="With stale tokens")
    assert shown() == ["oldernewer"]
    assert page.locator(".rollout .stale").all_text_contents() == ["older"]
    page.select_option("#kind", label="With tool output")
    assert shown() == ["callresult"]
    assert "forked from 4" in page.locator(".rollout:visible").text_content()
    page.select_option("#kind", label="All rollouts")
    page.fill("#text", "<SCRIPT>")
    assert shown() == [HOSTILE]
    page.fill("#text", "")
    page.select_option("#run", label="second")
    assert shown() == ["an answer"]


def test_the_chosen_prompts_answers_stand_side_by_side(page):
    def shown():
        return page.locator(".answer:visible pre").all_text_contents()

    assert shown() == ["five", "four", "4"]
    before, after, other_run = (each.bounding_box() for each in page.locator(".answer:visible").all())
    assert before["y"] == after["y"] < other_run["y"] and before["x"] + before["width"] <= after["x"]
    page.select_option("#question", index=1)
    assert shown() == [HOSTILE, HOSTILE]
    assert page.locator(".question:visible .prompt").text_content() == HOSTILE
    assert "second logged no answer" in page.locator(".question:visible").text_content()


def test_the_configs_table_has_only_what_differs(page):
    cells = [text.strip() for text in page.locator("#differences td").all_text_contents()]
    assert cells == ["note", "plain", "<i>marked</i>", "chain.april.oversample", "2", "4"]


def test_the_legend_picks_runs_out(page):
    def faded():
        lines = "[...document.querySelectorAll('[data-line]')]"
        opacities = page.evaluate(f"{lines}.map(g => [g.dataset.line, getComputedStyle(g).opacity])")
        return {run for run, opacity in opacities if opacity != "1"}

    page.click("#legend >> text=second")
    assert faded() == {"0"}
    assert page.locator(".answer:visible pre").all_text_contents() == ["4"]
    page.click("#legend >> text=second")
    assert faded() == set()


def test_a_link_brings_its_heading_just_under_the_legend(page):
    page.click("nav >> text=Rewards")
    bar, heading = (page.locator(selector).bounding_box() for selector in ("nav", "#rewards"))
    assert 0 <= heading["y"] - bar["y"] - bar["height"] < 20
