"""The page and the report, in headless Chromium."""

import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import plmforge
from tests.generators import save_generator
from tests.helpers import make_rows, write_csv
from tests.servers import serving
from tests.task_rows import task_rows

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
MARKUP = """</script><script>alert(1)</script><img src=x onerror=alert(2)>"'&amp;"""
LABELS = {"food": "<script>alert(3)</script>", "sport": '"><img src=x onerror=alert(4)>'}

pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium")


@pytest.fixture(scope="module")
def browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM) as browser,
    ):
        yield browser


@pytest.fixture
def page(browser):
    """No script in the data may run, even without the policy. Nothing loads from elsewhere."""
    page, faults, loaded = browser.new_page(bypass_csp=True), [], []
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: loaded.append(request.url))
    yield page
    assert page.locator("img, body script:not([type=module])").count() == 0
    page.close()
    assert not faults
    assert all(url.startswith(("http://127.0.0.1:", "file:")) for url in loaded)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory, base):
    folder, rows = tmp_path_factory.mktemp("hostile"), make_rows(200, tuple(LABELS))
    rows = [{"text": row["text"], "label": LABELS[row["label"]]} for row in rows]
    plmforge.train(rows, model=base, out=folder / "<b>model", epochs=2)
    return folder / "<b>model"


def test_the_page_shows_bars_under_its_policy(browser, hostile):
    with serving(hostile) as client, browser.new_page() as page:
        page.goto(client.address)
        page.get_by_label("text").fill("soup bread cheese")
        expect(page.locator(".bar bdi")).to_have_text([*LABELS.values()])
        track, bar = (
            page.locator(name).first.bounding_box()["width"] for name in (".track", ".track div")
        )
        [wanted] = client.service.model.predict("soup bread cheese")
        assert bar / track == pytest.approx(wanted["score"], abs=0.01)


def test_the_page_asks_for_the_key_and_keeps_labels_as_text(page, hostile):
    with serving(hostile, key="s3cret") as client:
        page.goto(client.address)
        page.get_by_label("API key").fill("s3cret")
        page.get_by_role("button", name="Connect").click()
        page.get_by_label("text").fill(MARKUP)
        expect(page.locator(".bar bdi").filter(has_text=LABELS["sport"])).to_have_count(1)
        assert "s3cret" not in page.locator("#curl").text_content()


def test_entities_and_answers_are_marked_in_place(page, trained):
    with serving(trained("ner")) as client:
        page.goto(client.address)
        page.get_by_label("text").fill(text := f"🍜🍜 {MARKUP} my old soup was good")
        expect(page.locator("mark").last).to_have_text("soupFOOD")
        page.locator("mark small").evaluate_all("tags => tags.forEach(tag => tag.remove())")
        assert page.locator(".passage").text_content() == text
    with serving(trained("qa")) as client:
        page.goto(client.address)
        page.get_by_label("question").fill("was good")
        page.get_by_label("context").fill("🍜 <i> my old bread was good")
        expect(page.locator("mark")).to_have_text("bread")


@pytest.mark.parametrize(
    ("kind", "typed", "shown"),
    [
        ("choice", ["", "was good", f"{MARKUP}\nsoup"], MARKUP),
        ("rerank", ["good", f"{MARKUP}\nsoup"], MARKUP),
        ("embedding", ["bread", f"{MARKUP}\nsoup"], MARKUP),
        ("extract", [MARKUP], MARKUP),
        ("multilabel", ["soup soup"], "food"),
        ("regression", ["soup soup"], "1"),
        ("masks", [f"{MARKUP} [MASK]"], MARKUP),
    ],
)
def test_the_page_of_each_other_task(page, trained, encoder, kind, typed, shown):
    with serving(encoder if kind == "masks" else trained(kind)) as client:
        page.goto(client.address)
        for index, text in enumerate(typed):
            page.locator("textarea").nth(index).fill(text)
        expect(page.locator("#result")).to_contain_text(shown)


def test_a_model_with_several_tasks(page, base):
    for name, kind in ("topics", "classification"), ("names", "ner"):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, task_rows(kind, 90))))
    plmforge.train(
        ["topics.jsonl", "names.jsonl"], model=base, out="model", method="mt-dnn", epochs=0
    )
    page.goto(Path("model/report.html").resolve().as_uri())
    expect(page.locator(".big")).to_have_count(2)
    with serving("model") as client:
        page.goto(client.address)
        page.get_by_label("text").fill("soup bread cheese")
        expect(page.locator("#result h2")).to_have_text(["topics", "names"])
        expect(page.locator(".given")).to_contain_text("food")


def test_text_is_streamed_and_a_refusal_is_shown(page, tmp_path):
    save_generator(tmp_path, "gpt2")
    with serving(tmp_path) as client:
        page.goto(client.address)
        page.get_by_label("text").fill("<b>soup")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#status")).to_contain_text("ms")
        assert [page.locator(".passage").text_content()] == client.service.model.generate("<b>soup")
        assert page.locator(".passage").evaluate("node => node.childNodes.length") > 5
        page.get_by_label("text").fill(MARKUP * 9)
        page.get_by_role("button", name="Run").click()
        expect(page.get_by_role("alert")).to_contain_text("</script><script>")


def test_a_report_keeps_all_of_the_data_as_text(page, hostile, classifier):
    rows = [
        {"text": f"{'soup bread cheese ' * 4}{MARKUP}", "label": label}
        for label in [*LABELS.values(), MARKUP, "food"]
    ]
    data = write_csv(Path("<img src=x onerror=alert(5)>.csv"), rows)
    plmforge.evaluate(hostile, data, against=classifier, report="page.html")
    page.goto(Path("page.html").resolve().as_uri())
    for part in ".quote", ".warnings", ".matrix":
        expect(page.locator(part).first).to_contain_text("<script>alert(")
    expect(page.locator("#command")).to_contain_text(str(data))
    page.goto((hostile / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text("<b>model")
    assert page.locator("svg polyline").count() >= 5
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
