import shutil

import pytest
from command_line import KERNEL, RELU, WRONG
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from test_datasets import command_in
from test_exports import add_attempt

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

    def add(task, candidate, verdict, gpu="NVIDIA H100", **columns):
        return add_attempt(tmp_path, candidate, verdict, task[1], task[0], gpu, **columns)

    add(relu, f"{WRONG}# {MARKUP}\n", {"status": "wrong", "message": MARKUP, "diagnosis": diagnosis})
    add(relu, KERNEL, timed(2.5e-4), parent=1)
    add(wide, KERNEL, timed(1e-3))
    add(odd, "", {"status": "crash"})
    # Two samples in the first step, and one of two turns in the second.
    for step in (1, 2):
        sample = {"gpu": None, "run": MARKUP, "step": step, "task_id": "level1/19"}
        failed = add(relu, WRONG, {"status": "wrong", "reward": 0}, **sample)
        add(
            relu,
            KERNEL,
            {"status": "pass", "own_launches": 1, "reward": 1},
            parent=failed if step == 2 else None,
            **sample,
        )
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

    browser.get((tmp_path / "report.html").as_uri())
    find("#device option")[1].click()
    assert texts("#curves") == ["Nothing was timed."]
    assert texts("#attempts td:nth-child(2)")[0] == "level1/19"
    assert texts("#passes title") == ["step 1, pass@1: 50%", "step 2, pass@1: 100%", "step 1, pass@2: 100%"]
    assert texts("#rewards title") == ["step 1, reward: 0.5", "step 2, reward: 0.5"]
    assert texts("#trends title") == ["step 1, wrong: 50%", "step 2, wrong: 50%"]
    assert browser.get_log("browser") == []
