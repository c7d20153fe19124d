"""Browser tests of `regtrack ui`. MLflow's format for saved views is internal, and may change."""

import os
import re
import shutil
import signal
import sys
from subprocess import PIPE, Popen
from types import SimpleNamespace

import pytest
from helpers import find_free_port, load_dataset
from playwright.sync_api import expect, sync_playwright

import regtrack as rt

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
pytestmark = [
    pytest.mark.plots,
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="No Chromium"),
]
STUDY_NAME = "<b>second</b>"


@pytest.fixture(scope="module")
def site(create_store):
    """A UI with a champion and two studies of the same rows, the second with over ten models."""
    store = create_store()
    port = find_free_port()
    boston = load_dataset("boston")
    settings = {"cv": 3, "tracking_uri": store}
    rt.run(boston, "medv", models={"earlier": rt.Forest(n_estimators=50)}, name="first", **settings)
    models = {"lm": rt.OLS(), "step": rt.Stepwise("medv ~ .")}
    models |= {f"on_{name}": rt.OLS(f"medv ~ {name}") for name in boston.columns[:9]}
    run = rt.run(boston, "medv", models=models, name=STUDY_NAME, **settings)
    run.promote("price")
    batch = load_dataset("boston", "test")
    health_results = [
        rt.monitor("models:/price@champion", rows, tracking_uri=store)
        for rows in (batch, batch.assign(medv=batch["medv"] + 20))
    ]
    command = [sys.executable, "-m", "regtrack", "ui", "--no-browser", "--port", str(port)]
    with (
        Popen([*command, "--tracking-uri", store], stdout=PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        try:
            url = server.stdout.readline().strip()
            assert url == run.url.replace(":5000", f":{port}")
            expect.set_options(timeout=60_000)
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)
            yield SimpleNamespace(
                run=run, health=health_results[-1], url=url, root=url.split("?")[0], browser=browser
            )
        finally:
            server.send_signal(signal.SIGTERM)


@pytest.fixture
def page(site):
    with site.browser.new_context(viewport={"width": 1280, "height": 1100}) as context:
        yield context.new_page()


def is_within_viewport(locator):
    expect(locator).to_be_visible()
    box = locator.bounding_box()
    return box["x"] + box["width"] <= 1280


def assert_after_reload_and_back(page, assert_content):
    assert_content()
    page.reload()
    assert_content()
    page.get_by_role("link", name="lm", exact=True).click()
    expect(page.get_by_text("OLS: medv").first).to_be_visible()
    page.go_back()
    assert_content()


def test_study_url_shows_its_leaderboard_and_links_to_other_pages(site, page):
    def assert_content():
        expect(page.locator(".verdict")).to_have_text(site.run.verdict)
        expect(page.locator("tbody th")).to_have_text(list(site.run.leaderboard.index))
        assert is_within_viewport(page.get_by_role("columnheader", name="train_adj_r2"))

    page.goto(site.url)
    assert_after_reload_and_back(page, assert_content)
    page.get_by_role("link", name="All studies").click()
    expect(page.locator("article a b")).to_have_text([STUDY_NAME, "first"])
    page.get_by_role("link", name="Report").first.click()
    expect(page.locator(".verdict")).to_have_text(site.run.verdict)
    assert page.locator(".overview").bounding_box()["height"] < 800
    assert page.request.get(f"{site.root}?study=none").status == 404


def test_runs_table_and_charts_show_every_model_of_the_study(site, page):
    leaderboard = site.run.leaderboard

    def assert_content():
        cells = page.locator('.ag-cell[col-id*="cv_rmse"]:not([col-id*="cv_rmse_se"])')
        expect(cells).to_have_count(len(leaderboard))
        positioned_values = sorted(
            (cell.bounding_box()["y"], float(cell.inner_text())) for cell in cells.all()
        )
        assert [value for _, value in positioned_values] == pytest.approx(
            list(leaderboard["cv_rmse"])
        )
        assert is_within_viewport(page.locator('.ag-header-cell[col-id*="train_adj_r2"]'))
        expect(page.locator('[col-id*="test_mse"]')).to_have_count(0)

    page.goto(site.url)
    page.get_by_role("link", name="Table of runs").click()
    assert_after_reload_and_back(page, assert_content)

    page.goto(site.url)
    page.get_by_role("link", name="Charts").click()
    cards = page.get_by_test_id("experiment-view-compare-runs-card")
    expect(cards.filter(has_text="cv_rmse").first.locator(".bars .point")).to_have_count(
        len(leaderboard)
    )
    trace = cards.filter(has_text="step_aic")
    trace.scroll_into_view_if_needed()
    expect(trace.locator(".scatterlayer .point")).to_have_count(len(site.run.models["step"].trace_))


def test_study_url_opens_the_parent_run_without_the_plugin(site, page):
    def assert_content():
        expect(page.get_by_text(site.run.verdict).first).to_be_visible()
        expect(page.get_by_role("columnheader", name="train_adj_r2")).to_be_attached()

    page.goto(re.sub(r"\?study=\w+", "", site.url))  # a server without the plugin ignores it
    assert_content()
    page.reload()
    assert_content()
    links = {
        name: page.get_by_role("link", name=name, exact=True).get_attribute("href")
        for name in ("Report", "Table of runs", "Charts")
    }
    page.goto(site.root + links["Report"])
    expect(page.frame_locator("iframe").locator(".verdict")).to_have_text(site.run.verdict)
    page.goto(site.root + links["Table of runs"])
    expect(page.locator('.ag-cell[col-id*="train_adj_r2"]')).to_have_count(
        len(site.run.leaderboard)
    )
    page.goto("about:blank")
    page.goto(site.root + links["Charts"])
    chart = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text="cv_rmse")
    expect(chart.first.locator(".bars .point")).to_have_count(len(site.run.leaderboard))


def test_version_page_shows_metrics_and_model_page_links_to_the_version(site, page):
    page.goto(f"{site.root}#/models/price/versions/1")
    expect(page.get_by_text("Metrics: cv_rmse")).to_be_visible()
    expect(page.get_by_text(re.compile(r"Inputs \(\d+\): .*lstat"))).to_be_attached()
    model_id = site.run.leaderboard["model_uri"].iloc[0].removeprefix("models:/")
    page.goto(f"{site.root}#/experiments/{site.run.experiment_id}/models/{model_id}")
    expect(page.get_by_role("link", name="price").first).to_be_visible()
    expect(page.get_by_text("Not registered")).to_have_count(0)


def test_report_is_legible_on_a_phone_in_dark_mode(site):
    phone_options = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
    with site.browser.new_context(**phone_options) as context:
        page = context.new_page()
        page.goto(f"{site.root}regtrack/{site.run.run_id}/report")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        expect(page.locator("body")).to_have_css("background-color", "rgb(26, 26, 26)")
        image_scales_script = (
            "[...document.images].filter(i => i.width).map(i => i.width / i.naturalWidth)"
        )
        assert set(page.evaluate(image_scales_script)) == {1}


def test_monitoring_run_links_to_the_charts_of_its_model(site, page):
    run_page = site.health.url.partition("#")[2].replace("/artifacts/report.html", "")
    page.goto(f"{site.root}#{run_page}")
    page.goto(site.root + page.get_by_role("link", name="Charts").get_attribute("href"))
    expect(page.get_by_text("Metrics by monitoring run")).to_be_visible()
    expect(page.get_by_role("link", name="price v1: degraded")).to_be_visible()
    expect(page.locator(".scatterlayer").first.locator(".point")).to_have_count(2)
