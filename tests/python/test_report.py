import json
import shutil
import sqlite3

import pytest
from command_line import KERNEL, RELU, WRONG
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from test_datasets import command_in

MARKUP = '</script><img src=x onerror="window.ran = 1"><!-- <script> ü'


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def add_attempt(archive, task, candidate, parent=None, gpu="NVIDIA H100", **verdict):
    """With made-up verdicts, since times need a GPU."""
    name, text = task
    ids = [archive.execute("INSERT INTO sources VALUES (NULL, '', ?)", [it]).lastrowid for it in (text, candidate)]
    archive.execute(
        "INSERT INTO attempts (task_name, task, candidate, verdict, parent, environment, author, task_settings) "
        "VALUES (?, ?, ?, ?, ?, ?, 'model', '{}')",
        [name, *ids, json.dumps({"message": "", **verdict}), parent, json.dumps({"gpu": gpu})],
    )


def test_the_report_in_a_browser(browser, tmp_path):
    def report():
        assert command_in(tmp_path)("report")[0] == 0
        browser.get((tmp_path / "report.html").as_uri())

    def find(selector):
        return browser.find_elements("css selector", selector)

    def texts(selector):
        return [element.get_attribute("textContent") for element in find(selector)]

    report()
    assert find("#empty")[0].is_displayed()

    def timed(ms):
        return {"status": "pass", "own_launches": 1, "candidate_ms": ms, "reference_ms": 1e-3, "speedup": 1e-3 / ms}

    relu, wide, odd = ("relu.py", RELU), ("wide.py", RELU.replace("48", "96")), ("<b>odd.py", "x")
    diagnosis = [{"kind": "wrong_tail", "cause": MARKUP, "fix": "", "evidence": MARKUP}]
    with sqlite3.connect(tmp_path / "home/archive.sqlite") as archive:
        add_attempt(archive, relu, f"{WRONG}# {MARKUP}\n", status="wrong", message=MARKUP, diagnosis=diagnosis)
        add_attempt(archive, relu, KERNEL, parent=1, **timed(2.5e-4))
        add_attempt(archive, wide, KERNEL, **timed(1e-3))
        add_attempt(archive, odd, "", status="crash")
        add_attempt(archive, relu, KERNEL, gpu=None, status="pass", own_launches=1)
    report()

    assert texts("#figures dd") == ["2 of 3", "4", "2.00×", "33%", "33%"]
    assert len(find("#curves .curve")) == 1 and len(find("#roofline .roof")) == 3
    assert texts("#speedups title") == ["relu: 4.00×", "wide: 1.00×"]
    # Two operators on 4 × 48 elements in 0.25 µs, and on twice as many in 1 µs.
    assert sorted(texts("#roofline title")) == ["relu: 0.00154 TFLOP/s", "wide: 0.000768 TFLOP/s"]

    find("#speedups rect")[0].click()
    WebDriverWait(browser, 60).until(lambda _: texts("#code") == [KERNEL])
    assert "+ 1," in texts("#diff .added")[0] and "+ 2," in texts("#diff .removed")[0]

    assert texts("#failures button") == ["crash1", "wrong: wrong_tail1"]
    find("#failures button")[1].click()
    (row,) = find("#attempts tr")
    row.click()
    WebDriverWait(browser, 60).until(lambda _: MARKUP in texts("#code")[0])
    assert texts(".diagnosis pre") == [MARKUP]
    assert not find("img, b") and browser.execute_script("return window.ran") is None

    find("#device option")[1].click()
    assert texts("#curves") == ["Nothing was timed."]
    assert browser.get_log("browser") == []
