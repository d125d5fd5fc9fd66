import os

import pytest
from selenium import webdriver

from harness import Machine

for name in list(os.environ):
    if name.startswith(("STAYLINE_", "TORCHFT_")) or name.lower().endswith("_proxy"):
        del os.environ[name]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with Machine(tmp_path) as machine:
        yield machine
    for process in machine.processes:
        print(*process.args, "\n", process.output()[-3000:])


@pytest.fixture
def lighthouse(machine):
    return machine.lighthouse()


@pytest.fixture(scope="session")
def browser():
    options = webdriver.ChromeOptions()
    for flag in "--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1200,1100":
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP *.example 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as browser:
        yield browser
