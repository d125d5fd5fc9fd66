"""The page, in headless Chromium. Screenshots are left in build/screenshots."""

import signal

from selenium.webdriver.common.by import By

from harness import ROOT, TOKEN, Session, eventually

MARKUP = '<img src=x onerror="document.title=1">&amp;'


class Page:
    def __init__(self, browser, lighthouse, host="127.0.0.1"):
        self.browser = browser
        browser.get_log("browser")
        browser.get(lighthouse.url.replace("127.0.0.1", host))

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def find(self, selector):
        return eventually(lambda: self._first(selector, ""))

    def shows(self, selector, text):
        eventually(lambda: self._first(selector, text))

    def _first(self, selector, text):
        """In one call, for the page may change between two."""
        return self.browser.execute_script(
            """const found = document.querySelector(arguments[0]);
            return found?.checkVisibility() && found.innerText.includes(arguments[1]) && found;""",
            selector,
            text,
        )

    def sign_in(self, token=TOKEN):
        self.find("#token").send_keys(token + "\n")
        return self

    def press(self, action, replica):
        self.find(f'#replicas tr[data-name="{replica}"] [value={action}]').click()
        self.find("#proceed").click()

    def save(self, name):
        (ROOT / "build/screenshots").mkdir(exist_ok=True)
        self.browser.save_screenshot(ROOT / f"build/screenshots/{name}.png")


def test_an_operator_signs_in_kills_and_drains(browser, lighthouse):
    a, b = (lighthouse.replica(name, STAYLINE_AUTO_SAVE=0) for name in "ab")
    page = Page(browser, lighthouse).sign_in("a guess")
    page.shows("#problem", "not its token")
    page.sign_in(f" {TOKEN} ")
    lighthouse.await_training(2)
    page.shows("#jobs", "2 of 2")

    page.press("kill", "b")
    assert b.result()[0] == -signal.SIGKILL
    assert "killed by an operator" in page.find(".lane .failed").get_attribute("title")
    page.shows("#log", "b was killed by an operator")
    page.press("drain", "a")
    page.shows("#answer", "would lose the state")
    page.save("refusal")
    page.find("#force").click()
    page.find("#proceed").click()
    assert a.result()[0] == 75
    page.shows("#legend", "1 left")

    fetched = browser.execute_script("return performance.getEntries().map((e) => e.name)")
    assert all(url.startswith(lighthouse.url) for url in fetched if "://" in url)
    assert {entry["source"] for entry in browser.get_log("browser")} <= {
        "network",
        "recommendation",
    }
    lighthouse.process.terminate()
    page.shows("#problem", "does not answer")


def test_over_plain_http_the_page_sends_only_the_key(browser, lighthouse):
    """The lighthouse sees a caller on loopback, and would accept the token if it were sent."""
    lighthouse.replica("a")
    lighthouse.await_training(1)
    page = Page(browser, lighthouse, "head.example").sign_in()
    page.shows("#problem", "Not sent")
    assert browser.execute_script("return sessionStorage.length") == 0
    page.sign_in(lighthouse.key).shows("#jobs", "1 of 1")
    page.press("kill", "a")
    page.shows("#answer", "the key is read-only")


def test_a_site_that_points_its_name_at_the_lighthouse_reads_nothing(browser, machine):
    lighthouse = machine.lighthouse("--http_host=head.example", token="")
    Page(browser, lighthouse, "rebound.example").shows("#problem", "allow it with --http_host")
    Page(browser, lighthouse, "head.example").shows("#empty", "No job")


def test_names_and_reasons_stay_text(browser, machine):
    lighthouse = machine.lighthouse(token="", timeout_ms=60_000)
    waits, leaves = (Session(lighthouse, MARKUP, name + MARKUP) for name in "ab")
    waits.ask()
    leaves.send(leave={"reason": MARKUP})
    page = Page(browser, lighthouse)
    page.shows("#waiting", "Held up: ")
    page.find("#jobs a").click()
    for selector in "#jobs", "#name", "#replicas", "#log":
        page.shows(selector, MARKUP)
    page.find("#replicas [value=kill]:enabled").click()
    page.shows("#question", MARKUP)
    assert not page.all("img")
    assert browser.title == "Stayline"


def test_another_site_can_neither_act_nor_read(browser, machine, lighthouse):
    replica = lighthouse.replica("a")
    lighthouse.await_training(1)
    Page(browser, lighthouse).sign_in().shows("#jobs", "1 of 1")
    (machine.folder / "site").mkdir()
    flags = "-u", "-m", "http.server", "--bind=127.0.0.1", "-d", machine.folder / "site", "0"
    browser.get(machine.start("python", *flags).says(r"http://[\d.:]+/")[0])
    outcomes = browser.execute_script(
        """
        const [url, token] = arguments, headers = { Authorization: `Bearer ${token}` };
        return Promise.allSettled([
          fetch(url + "kill?replica=a", { method: "POST", mode: "no-cors" }),
          fetch(url + "kill?replica=a", { method: "POST", headers }),
          fetch(url + "healthz"),
        ]).then((all) => all.map((one) => one.status));
        """,
        lighthouse.url,
        TOKEN,
    )
    assert outcomes == ["fulfilled", "rejected", "rejected"]
    assert lighthouse.job()["failures"] == 0
    assert replica.poll() is None
    assert "frame-ancestors 'none'" in lighthouse.http("")[2]["Content-Security-Policy"]


def test_five_hundred_replicas_fit_one_screen_with_trouble_first(browser, machine):
    lighthouse = machine.lighthouse("--all_replicas=500", timeout_ms=600_000)
    sessions = [Session(lighthouse, "large", f"node-{i}", least=500) for i in range(500)]
    for i, session in enumerate(sessions):
        session.ask(sequence=i + 1, step=9)
    for i in 0, 499:
        offer = sessions[i].offer()
        assert (offer.sequence, len(offer.quorum.members)) == (i + 1, 500)
    page = Page(browser, lighthouse).sign_in()
    page.shows("#jobs", "500 of 500")
    sessions[321].stream.cancel()
    sessions[7].ask(sequence=1000, step=9)
    page.shows("#replicas tr", "node-321")
    page.shows("#waiting", "to reach a step boundary")
    page.save("large")
    assert len(page.all("#map i")) == 500
    assert page.find("#map").size["height"] < 120
    page.shows("#more", "Show all 500")
    page.find("#map [data-name=node-444]").click()
    assert [row.get_attribute("data-name") for row in page.all("#replicas tr")] == ["node-444"]
