"""The demo in Chromium."""

import os
import shutil
import subprocess
import threading
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pandas as pd
import pytest

import hf_tsfm
from hf_tsfm.hub.examples import EXAMPLES, generate_promotion_tables
from tests.hub.helpers import find_free_port, wait_for_port
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow
sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = "<img src=x onerror=document.title=1>"
TIMEOUT_MILLISECONDS = 120_000


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@contextmanager
def visit(browser, port, **page_options):
    """Yield the demo's page, and assert afterwards that it requested nothing from another host."""
    with closing(browser.new_page(**page_options)) as page:
        hosts = set()
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.goto(f"http://127.0.0.1:{port}")
        yield page
    assert hosts <= {"127.0.0.1", None}


@contextmanager
def open_page(browser, command, directory):
    """Yield the page of the demo process that `command` starts."""
    port = find_free_port()
    variables = {"GRADIO_TEMP_DIR": str(directory / "uploads"), "GRADIO_SERVER_NAME": "127.0.0.1"}
    with subprocess.Popen(
        command, cwd=directory, env=os.environ | variables | {"GRADIO_SERVER_PORT": str(port)}
    ) as process:
        try:
            wait_for_port(port, process)
            with visit(browser, port) as page:
                yield page
        finally:
            process.kill()


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    tiny_model("cats").save_pretrained(directory := tmp_path_factory.mktemp("models") / "mine")
    return directory


@pytest.fixture(scope="module")
def port(model_directory, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("uploads")))
        from hf_tsfm.hub import demo

        with closing(demo.serve([model_directory, "seasonal-naive"], port=find_free_port(), block=False)) as app:
            yield app.server_port


def upload_file(page, path):
    page.locator("#file input[type=file]").set_input_files(path)
    expect(page.get_by_label("Hourly series")).not_to_be_checked()


def press_forecast(page, horizon=None):
    if horizon:
        page.get_by_label("Horizon").fill(str(horizon))
    page.get_by_role("button", name="Forecast", exact=True).click()


def enter_text(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.get_by_label(label, exact=True).press("Enter")
    page.get_by_label(label, exact=True).blur()


def test_upload_with_covariates_gets_its_forecast_for_any_series(browser, port, model_directory, tmp_path):
    table, future = (frame.replace({"West": MARKUP, "South": "=1+1"}) for frame in generate_promotion_tables())
    table.loc[[3, 5], "sales"] = -200, -300
    table.to_csv(file := tmp_path / "sales.csv", index=False)
    future.to_csv(future_file := tmp_path / "future.csv", index=False)
    expected = hf_tsfm.forecast(
        file, 6, model_directory, future_file, output=tmp_path / "expected.csv", na_values=[-200, -300]
    )
    with visit(browser, port) as page:
        upload_file(page, file)
        page.get_by_text("Columns and covariates").click()
        page.locator("#future input[type=file]").set_input_files(future_file)
        expect(page.locator("#future .filename")).to_contain_text("future")
        page.get_by_text("More options").click()
        for marker in ("-200", "-300"):
            enter_text(page, "Missing value markers", marker)
        press_forecast(page, horizon=6)
        with page.expect_download() as download:
            page.get_by_text("Download all series").click()
        pd.testing.assert_frame_equal(pd.read_csv(download.value.path()), pd.read_csv(tmp_path / "expected.csv"))

        page.get_by_label("Series", exact=True).fill("onerror")
        page.get_by_role("option", name=MARKUP).click()
        first_value = expected.loc[expected["id"] == MARKUP, "forecast"].iloc[0]
        expect(page.locator("#rows td").nth(1)).to_have_text(f"{first_value:#.4g}")
        expect(page.locator("#chart .legendtext")).to_have_text(["History", "80% interval", "Forecast"])
        assert page.title() == "Forecast a table" and not page.locator("img[src=x]").count()

        page.get_by_label("Horizon").fill("7")
        expect(page.locator("#chart")).to_be_hidden()


def test_errors_appear_below_their_input_and_options_reset_with_the_table(browser, port, tmp_path):
    (file := tmp_path / "bad.csv").write_text(f"date,y\n2024-01-01,1\n2024-01-02,{MARKUP}\n2024-01-03,3\n")
    with visit(browser, port) as page:
        upload_file(page, file)
        press_forecast(page)
        expect(page.locator(".failure:visible")).to_contain_text(MARKUP)
        assert str(tmp_path.parent) not in page.locator(".failure:visible").inner_text()
        page.get_by_label("Hourly series").check()
        expect(page.locator(".failure:visible")).to_have_count(0)
        if not page.get_by_label("Frequency").is_visible():
            page.get_by_text("More options").click()
        page.get_by_label("Frequency").fill("fortnightly")
        press_forecast(page)
        expect(page.locator("#freq-error")).to_contain_text("“Frequency” 'fortnightly'")
        expect(page.get_by_label("Frequency")).to_be_enabled()
        page.get_by_label("Monthly series").check()
        expect(page.get_by_label("Frequency")).to_have_value("")
        press_forecast(page)
        expected_time = EXAMPLES[1].generate_table()["time"].max() + pd.DateOffset(months=2)
        expect(page.locator("#rows tbody tr").nth(1)).to_contain_text(f"{expected_time:%Y-%m-%d}")


def test_results_fit_a_phone_in_dark_mode(browser, port):
    with visit(browser, port, viewport={"width": 390, "height": 800}, color_scheme="dark") as page:
        press_forecast(page)
        label = page.locator("#chart .ytick text").first
        expect(label).to_be_in_viewport()
        expect(label).to_have_css("fill", page.locator("h1").evaluate("node => getComputedStyle(node).color"))
        for selector in ("html", "#rows", "#chart"):
            assert page.locator(selector).evaluate("node => node.scrollWidth <= node.clientWidth"), selector


def test_inputs_are_locked_during_a_forecast(browser, port, monkeypatch):
    from hf_tsfm.hub import demo

    run, release = demo.run_forecast_and_backtest, threading.Event()
    monkeypatch.setattr(
        demo, "run_forecast_and_backtest", lambda *args, **kwargs: release.wait(120) and run(*args, **kwargs)
    )
    with visit(browser, port) as page:
        press_forecast(page, horizon=5000)
        for element in (page.get_by_role("button", name="Forecasting…"), page.get_by_label("Monthly series")):
            expect(element).to_be_disabled()
        release.set()
        expect(page.locator("#horizon-error")).to_contain_text("from 1 to 1,000, not 5000")
        expect(page.get_by_label("Monthly series")).to_be_enabled()
