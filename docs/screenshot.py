"""Regenerate report.png, the first screen of a report. Needs Chromium and the test extra."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import regtrack as rt

docs_directory = Path(__file__).absolute().parent
with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
    data = docs_directory.parent / "examples/data/boston_train.csv"
    run = rt.run(data, "medv", name="Boston house values", tracking_uri=f"{directory}/mlflow.db")
    offline_flags = ["--disable-background-networking", "--disable-component-update"]
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=offline_flags
    )
    page = browser.new_page(viewport={"width": 1100, "height": 800})
    page.goto((run.save(f"{directory}/study") / "artifacts/report.html").as_uri())
    height = page.locator(".overview").evaluate("box => box.getBoundingClientRect().bottom") + 16
    page.screenshot(
        path=docs_directory / "report.png", clip={"x": 0, "y": 0, "width": 1100, "height": height}
    )
