"""The report's page, in headless Chromium. Screenshots are left in build/screenshots."""

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from event_logs import Log, command, long_run
from harness import ROOT

HOSTILE = [
    "</script><script>document.title='run'</script>",
    "<!--<script>\"'&amp;<img src=x onerror=\"document.title='run'\">",
    "{{data}} {{report}} ${1} $& \\u003c",
    "\u202eמשחק الإصدار 🦀",
    "__proto__",
]


class Page:
    def __init__(self, browser, log):
        self.browser, self.file = browser, log.with_name("page.html")
        done = command(log, "-o", self.file)
        assert done.returncode == 0, done.stderr
        browser.get(self.file.as_uri())

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def check(self, screenshot):
        """Nothing has failed, been fetched, or pushed the page wider than the window."""
        (ROOT / "build/screenshots").mkdir(exist_ok=True)
        self.browser.save_screenshot(ROOT / f"build/screenshots/{screenshot}.png")
        assert self.browser.get_log("browser") == []
        assert self.browser.execute_script(
            """const {scrollWidth, clientWidth} = document.documentElement;
            return scrollWidth <= clientWidth && !performance.getEntriesByType("resource").length
                && !/NaN|undefined|Infinity/.test(document.body.innerText + timeline.innerHTML);"""
        )


@pytest.fixture
def show(browser, tmp_path):
    def show(content):
        (tmp_path / "events.jsonl").write_bytes(content)
        return Page(browser, tmp_path / "events.jsonl")

    browser.get("about:blank")
    browser.get_log("browser")
    return show


def test_it_shows_the_figures_and_zooms(show):
    log = Log().wait(5).form().train(10).wait(2).die("b").all("abort").form().train(10)
    log.heal("b", 0.25).train(10).wait(4).die("a", "SIGSEGV").die("c").form().train(10).end()
    page = show(log.text().encode())
    assert page.find("h1").text == "story finished"
    assert page.texts("dd.value") == ["40", "51.3 s", "78.0%", "3", "6.25 s"]
    assert page.texts("#spent .number")[::2] == ["40.0 s", "6.25 s", "5.00 s", "51.3 s"]
    first = ["0:17.0", "10", "b", "Died: SIGKILL", "11.3 s", "2.25 s", "1", "0"]
    assert page.texts("#faults td")[:8] == first
    page.check("report")

    Select(page.find("#order")).select_by_value("cost")
    assert page.texts("#faults .name") == ["a", "c", "b"]

    whole = page.texts("#progress text")
    page.find("#faults button").click()
    assert page.texts("#progress text") != whole
    page.find("#zoom-out").click()
    assert page.texts("#progress text") == whole

    mouse = ActionChains(page.browser, duration=0)
    mouse.move_to_element(page.find("#lanes")).perform()
    assert "b: up, but not training" in page.find("#tooltip").text
    mouse.click_and_hold().move_by_offset(200, 0).release().perform()
    assert page.texts("#progress text") != whole
    page.check("report-zoomed")


def test_what_users_have_written_stays_text(show):
    log = Log([*HOSTILE, "x" * 5000, "bad-BYTE", "survivor"], job=HOSTILE[0]).form().train(5)
    for name in log.replicas[:-1]:
        log.die(name, name).form().train(5)
    page = show(log.end(HOSTILE[1], 1).text().encode().replace(b"BYTE", b"\xff"))
    assert page.browser.title == f"{HOSTILE[0]}: Stayline report"
    assert page.find("#ending bdi").text == HOSTILE[1]
    assert page.texts("#faults .name") == [*HOSTILE, "x" * 128 + "...", "bad-\ufffd"]
    assert page.texts("#faults .prose bdi") == [*HOSTILE, "x" * 1024 + "...", "bad-\ufffd"]
    assert set(HOSTILE) < set(page.texts("#names div"))
    ActionChains(page.browser, duration=0).move_to_element(page.find("#lanes")).perform()
    assert len(page.texts("script")) == 2
    assert page.texts("img") == []
    page.check("report-hostile")


@pytest.mark.parametrize("log", [Log(), Log("a").wait(3).die("a").end("no such file", 1)])
def test_a_run_that_never_trained(show, log):
    page = show(log.text().encode())
    assert page.texts("dd.value")[0] == "0"
    page.check("report-empty")


def test_a_long_run_makes_a_small_page_that_counts_everything(show):
    page = show(long_run(steps=40_000, faults=5100, replicas=3).text().encode())
    assert page.file.stat().st_size < 2_000_000
    steps, _wall, _share, faults, cost = page.texts("dd.value")
    assert (steps, faults, cost) == ("40,000", "5,100", "1 h 4 min")
    assert "the costliest 5,000 of 5,100" in page.find("#faults-note").text
    assert len(page.texts("#causes tbody tr")) == 3
    page.find("#more").click()
    assert len(page.texts("#faults tbody")) == 100
    page.check("report-many-faults")


def test_more_replicas_than_there_are_lanes(show):
    page = show(long_run(steps=100, faults=1, replicas=1100).text().encode())
    assert len(page.texts("#names div")) == 1000
    assert "Only 1,000 of the replicas" in page.find("#lanes-note").text
    page.check("report-many-replicas")
