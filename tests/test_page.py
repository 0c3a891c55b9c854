"""The report's page, in real browsers."""

import re
import shutil
import socket
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browsers import ChromiumTab, FirefoxTab, find_browser
from marionette_driver.marionette import Marionette
from playwright.sync_api import expect, sync_playwright
from support import wait_until

import sca

pytestmark = pytest.mark.xdist_group("reports")
OPEN_EVERY_FOLD = "document.querySelectorAll('details').forEach((fold) => (fold.open = true))"
IS_LOADED = (
    "[...document.images].every((image) => image.complete && !image.src.includes('svg+xml')) && "
    "document.querySelector('#x-answers tr') != null"
)
LIST_CLIPPED_ELEMENTS = """[...document.querySelectorAll('.scroll, td, th, p, img')]
    .filter((element) => element.scrollWidth > element.clientWidth + 1
        || element.getBoundingClientRect().right > document.documentElement.offsetWidth + 1)
    .map((element) => element.closest('section')?.id + ': ' + element.textContent.slice(0, 40))"""


@pytest.fixture(scope="module")
def chromium():
    path = find_browser("chromium", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    path = find_browser("firefox-esr", "firefox")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    client = Marionette(bin=path, port=port, headless=True, gecko_log=str(tmp_path_factory.mktemp("firefox") / "log"))
    client.start_session()
    yield client
    client.quit(in_app=False, clean=True)
    client.cleanup()


@pytest.fixture(params=["chromium", "firefox"])
def tab(request):
    return {"chromium": ChromiumTab, "firefox": FirefoxTab}[request.param](request.getfixturevalue(request.param))


@pytest.fixture
def url(shipped_reports):
    return (shipped_reports["ex2.2.22"] / "report.html").as_uri()


def get_top(tab, element_id):
    return tab.evaluate(f"Math.round(document.getElementById('{element_id}').getBoundingClientRect().top)")


@pytest.mark.parametrize("width", [1280, 390])
def test_nothing_is_clipped_at_desktop_and_phone_widths(tab, url, width):
    tab.open(url, width)
    wait_until(lambda: tab.evaluate(IS_LOADED), 30)
    assert tab.evaluate("document.querySelectorAll('section > details[open]').length") == 0
    tab.evaluate(OPEN_EVERY_FOLD)
    assert tab.evaluate(LIST_CLIPPED_ELEMENTS) == []
    images = tab.evaluate(
        "[...document.images].filter((image) => image.offsetWidth)"
        ".map((image) => [image.className, image.offsetWidth / image.getAttribute('width')])"
    )
    assert {layout for layout, _ in images} == {"wide" if width == 1280 else "narrow"}
    assert min(scale for _, scale in images) > 0.8  # nine-point text is then at least 9 px high


def test_the_page_needs_no_network_and_has_no_broken_link(chromium, url):
    page, errors = chromium.new_page(offline=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url.startswith("http") and errors.append(request.url))
    page.goto(url)
    page.wait_for_function(IS_LOADED)
    assert page.evaluate("[...document.links].every(a => !a.hash || document.getElementById(a.hash.slice(1)))")
    assert not errors


def test_a_link_opens_its_fold_and_back_returns(tab, url):
    tab.open(f"{url}#caps")
    assert tab.evaluate("[...document.querySelectorAll('section > details[open]')].map((d) => d.parentNode.id)") == [
        "caps"
    ]
    wait_until(lambda: abs(get_top(tab, "caps")) <= 1, 10)
    tab.evaluate("scrollBy(0, 100)")
    tab.evaluate("document.querySelector('#caps a[href=\"#condition-hinge\"]').click()")
    wait_until(lambda: tab.evaluate("document.querySelector('#how details').open"), 10)
    assert 0 <= get_top(tab, "condition-hinge") + 1 < 700
    tab.go_back(f"{url}#caps")
    wait_until(lambda: abs(get_top(tab, "caps") + 100) <= 1, 10)


def test_reload_and_back_keep_the_scroll_position_and_the_explorer(tab, url, shipped_reports):
    tab.open(url)
    wait_until(lambda: tab.evaluate(IS_LOADED), 30)
    tab.evaluate(OPEN_EVERY_FOLD)
    controls = {"x-run": "7", "x-context": "5", "x-dose": "3"}
    for name, value in controls.items():
        tab.evaluate(f"Object.assign(document.getElementById('{name}'), {{value: {value}}}).oninput()")
    wait_until(lambda: tab.evaluate("history.state.controls") == controls, 10)
    tab.evaluate("document.getElementById('published').scrollIntoView()")  # below every figure and the explorer
    wait_until(lambda: tab.evaluate("history.state.scrollY == scrollY"), 10)

    def assert_restored():
        wait_until(lambda: tab.evaluate(IS_LOADED), 30)
        wait_until(lambda: abs(get_top(tab, "published")) <= 2, 10)
        assert {name: tab.evaluate(f"document.getElementById('{name}').value") for name in controls} == controls

    tab.reload()
    assert_restored()
    tab.open((shipped_reports["seeds"] / "report.html").as_uri())
    tab.go_back(url)
    assert_restored()


def test_the_explorer_shows_what_the_model_computes(shipped_reports, chromium):
    output_directory, page = shipped_reports["ex2.2.22"], chromium.new_page()
    page.goto(f"{(output_directory / 'report.html').as_uri()}#explorer")
    assert len(page.locator("#x-data").text_content()) < 2e6
    expect(page.locator("#x-context option")).to_have_count(30)
    page.select_option("#x-run", label="middle, seed 700")
    page.select_option("#x-context", index=5)
    model = sca.load(output_directory / "runs/middle/700/checkpoint.safetensors")
    with np.load(output_directory / "data/base/holdout-k3.npz") as holdout:
        context = sca.Contexts(model.task, holdout["contexts"][holdout["op"] == 3][5:6])
    for step, dose in ((0, 0), (2, 0.5)):
        page.fill("#x-dose", str(step))
        expect(page.locator("#x-dose")).to_have_attribute("aria-valuetext", str(dose))
        alphas = model.stream(context, dose)[0, 0, :, 0]
        role = int(alphas.abs().argmax())
        cell = page.locator("#x-alpha tr").nth(3).locator("td").nth(role)
        expect(cell).to_have_attribute("title", f"α = {alphas[role]:.2f}")
        code, *displayed = (
            text.strip("%") for text in page.locator("#x-answers tr").nth(1).locator("td").all_inner_texts()
        )
        expected = (model.predict(context, dose), context.predictive(), context.predictive("null"))
        assert list(map(int, displayed)) == pytest.approx([100 * p[code.strip(" ✓")][0] for p in expected], abs=0.51)


def test_the_explorer_marks_the_true_answer_and_agrees_with_its_controls_after_back(shipped_reports, chromium):
    output_directory, page = shipped_reports["ex2.2.22"], chromium.new_page()
    page.goto(f"{(output_directory / 'report.html').as_uri()}#explorer")
    page.select_option("#x-run", label="control, seed 700")
    page.wait_for_function("history.state.controls['x-run'] > 0")
    page.goto((shipped_reports["seeds"] / "report.html").as_uri())
    page.go_back()
    page.wait_for_url("**/ex2.2.22/report.html#explorer")
    expect(page.locator("#x-run option:checked")).to_have_text("control, seed 700")
    model = sca.load(output_directory / "runs/control/700/checkpoint.safetensors")
    with np.load(output_directory / "data/base/holdout-k3.npz") as holdout:
        context = sca.Contexts(model.task, holdout["contexts"][holdout["op"] == 3][:1])
    alphas = model.stream(context)[0, -1, :, 0]
    role = int(alphas.abs().argmax())
    expect(page.locator("#x-alpha tr").first.locator("td").nth(role)).to_have_attribute(
        "title", f"α = {alphas[role]:.2f}"
    )
    p = model.predict(context)
    assert p.columns[context.colours[0, -1, 2]] in page.locator("#x-answers tr", has_text="✓").inner_text()
    off = page.locator("#x-answers tr").last.locator("td").nth(1).inner_text()
    assert int(off.strip("%")) == pytest.approx(100 * (1 - p.sum(axis=None)), abs=0.51)


def test_figures_and_their_data_download_from_the_page_alone(shipped_reports, chromium, tmp_path):
    output_directory, page = shipped_reports["ex2.2.22"], chromium.new_page(offline=True)
    page.goto(Path(shutil.copy(output_directory / "report.html", tmp_path)).as_uri())
    page.evaluate(OPEN_EVERY_FOLD)
    for figure in page.locator("figure").all():
        assert {name.rpartition(".")[2] for name in figure.locator("button").all_inner_texts()} == {"svg", "csv"}
    for name in ("figures/dose-response.svg", "tables/doses.csv"):
        with page.expect_download() as saved:
            page.locator("#figure-dose-response button", has_text=Path(name).name).click()
        assert saved.value.path().read_bytes() == (output_directory / name).read_bytes()


@pytest.mark.parametrize("section", ["spill-map", "contrasts"])
def test_the_download_of_a_table_has_its_cells(chromium, url, section):
    page = chromium.new_page()
    page.goto(f"{url}#{section}")
    fold = page.locator(f"#{section} details details").first
    with page.expect_download() as saved:
        fold.get_by_role("button", name="this table").click()
    actual = pd.read_csv(saved.value.path(), dtype=str).fillna("undefined")
    assert list(actual) == fold.locator("th").all_text_contents()
    for cell, text in zip(actual.to_numpy().flat, fold.locator("td").all_text_contents(), strict=True):
        if re.fullmatch(r"−?[\d.]+", text):
            assert float(cell) == pytest.approx(float(text.replace("−", "-")), abs=0.00051)
        else:
            assert cell.removeprefix("'") == text and not cell.startswith(("=", "+"))


def test_printing_from_a_phone_shows_every_fold_and_figure_and_then_restores_the_page(chromium, url):
    page = chromium.new_page(viewport={"width": 390, "height": 800})
    page.goto(url)
    page.wait_for_function(IS_LOADED)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})  # A4, within its margins
    assert page.locator("img.wide:visible").count() == page.locator("figure").count() > 20
    assert page.evaluate(LIST_CLIPPED_ELEMENTS) == []
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("section > details[open]").count() == 0


def test_printing_keeps_the_swatches(shipped_reports, chromium):
    page = chromium.new_page()
    page.goto((shipped_reports["ex2.2.18"] / "report.html").as_uri())
    page.evaluate("document.body.replaceChildren(document.querySelector('.swatch'))")
    page.evaluate("document.querySelector('.swatch').style.background = '#0f0'")
    streams = re.findall(rb"stream\n(x.*?)\nendstream", page.pdf(print_background=False), re.S)
    assert any(b"0 1 0 rg" in zlib.decompress(stream) for stream in streams)
