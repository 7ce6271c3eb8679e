"""The page in headless Chromium, offline."""

import shutil

import pytest

import gfcr_jax as gfcr
from tests.reporting.logs import HOSTILE, rollout, rows, write_run

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    logged = [
        rollout(5, (HOSTILE, "sampled", 4), prompt=[{"role": "user", "content": f"Echo {HOSTILE}"}]),
        rollout(9, ("older", "sampled", 2), ("newer", "sampled", 8), correct=False, reward=None),
        rollout(9, ("call", "sampled", 8), ("result", "environment", 8), forked_from=4),
    ]
    metrics = rows(20, lambda step: {f"groups/dropped/{HOSTILE}": 1}, lambda step: {"accuracy": 0.5})
    first = write_run(folder / "<b>first", metrics, logged)
    return gfcr.report(first, write_run(folder / "second", rows(12), [rollout(3)]))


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
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 10 and all(widths)
    assert page.evaluate("window.ran") is None
    assert HOSTILE in page.locator(".rollout pre").all_text_contents()
    assert f"user: Echo {HOSTILE}" in page.locator(".prompt").all_text_contents()
    assert "<b>first" in page.locator("#runs").text_content()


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
