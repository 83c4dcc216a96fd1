"""The report and a notebook's output, in Chromium."""

import csv
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import rag_circuits as rc
from rag_circuits.viewer import page as report

HOSTILE = "<script>document.title = 'run'</script><img src=x onerror=\"document.title = 'run'\"><!--"
LOG = [
    {
        "id": "b",
        "question": "Which river?",
        "answer": "It is the Aul. It is wide.",
        "gold": "Aul",
        "team": "red",
    },
    {"id": "c", "question": "=1+1", "answer": "@sum", "gold": "two"},
    {"id": "d", "question": ""},
    {"id": "a", "question": HOSTILE, "answer": HOSTILE, HOSTILE: HOSTILE},
]
PASSAGES = ["Hesby is a port. It is on the Aul.", {"text": HOSTILE, "title": HOSTILE, "source": HOSTILE}]


@pytest.fixture(scope="module")
def found(tiny_chat):
    return rc.explain_log(tiny_chat, [record | {"passages": PASSAGES} for record in LOG])


@pytest.fixture(scope="module")
def browser():
    paths = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=next(filter(None, paths), None), args=offline)


@pytest.fixture
def page(browser):
    page, trouble = browser.new_page(), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or trouble.append(request.url))
    yield page
    assert not trouble and page.title() != "run"
    page.close()


def shares(page):
    return page.locator(".rcx-passage .rcx-share b").all_inner_texts()


def percent(values):
    return [pytest.approx(100 * value, abs=0.11) for value in values]


def numbers(texts):
    return [float(text.replace("−", "-").rstrip("%")) for text in texts]


def test_a_reader_clicks_through_the_report(found, page, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_PLAIN", 2)
    monkeypatch.setattr(report, "_BLOCK", 2)
    found.save(tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    ids, why = page.locator("#list td:first-child"), found[0]
    riskiest = sorted((found[i] for i in (0, 1, 3)), key=lambda own: -own.risk)
    expect(ids).to_have_text([*(own.example.id for own in riskiest), "d"])
    expect(page.locator("#list td:nth-child(5)")).to_have_text([*(f"{own.risk:.0%}" for own in riskiest), ""])
    for order in ("abcd", "dcba"):
        page.locator("th button").first.click()
        expect(ids).to_have_text(list(order))
    page.fill("#search", "RED river")
    expect(ids).to_have_text(["b"])
    page.fill("#search", "")
    page.select_option("#verdict", "failed")
    ids.click()
    expect(page.locator("#cards")).to_contain_text("the question is empty")
    page.select_option("#verdict", "")

    page.locator("#list tr", has_text="Which river?").click()
    expect(page.locator(".rcx-edge").first).to_be_attached()
    assert numbers(whole := shares(page)) == percent(passage.share for passage in why.passages)
    page.get_by_role("button", name="sentence 2").click()
    assert numbers(shares(page)) == percent(why.sentences[1].shares) and shares(page) != whole
    assert "".join(page.locator(".rcx-chosen").all_text_contents()).strip() == "It is wide."
    page.locator("[data-token]").nth(1).click()
    expect(page.locator(".rcx-summary")).to_contain_text("For a token")
    assert (
        shares(page) != whole
        and 0 < page.locator(".rcx-edge.rcx-dim").count() < page.locator(".rcx-edge").count()
    )
    page.get_by_role("button", name="the whole answer").click()
    page.get_by_role("button", name="sentence", exact=True).click()
    assert shares(page) == whole and page.locator(".rcx-by-sentence .rcx-sentence[title]").count()

    page.locator("#list tr", has_text="onerror").click()  # from a packed block
    expect(page.locator(".rcx-question")).to_have_text(HOSTILE)
    expect(page.locator(".rcx-passage p.rcx-text").nth(1)).to_have_text(HOSTILE)
    assert not page.locator("img").count()


def test_the_overview_narrows_the_list(found, page, tmp_path):
    found.save(tmp_path, group_by=HOSTILE)
    page.goto((tmp_path / "report.html").as_uri())
    ids = page.locator("#list td:first-child")
    page.get_by_role("button", name="no problem found").first.click()
    expect(ids).to_have_count(int((found.to_frame()["cause"] == "none").sum()))
    expect(page.locator(".rcx-diagnosis")).to_contain_text("No problem found")
    page.locator(".groups table").get_by_role("button", name="onerror").click()
    expect(ids).to_have_text(["a"])
    page.locator("#picked").click()
    expect(ids).to_have_count(4)
    assert not page.locator("img").count()


def test_a_notebooks_outputs_are_live_and_keep_text_as_text(found, page, tmp_path):
    outputs = found[0]._repr_html_() + found[3]._repr_html_() + found._repr_html_()
    (tmp_path / "notebook.html").write_text(f"<!doctype html><meta charset=utf-8>{outputs}", encoding="utf-8")
    page.goto((tmp_path / "notebook.html").as_uri())
    expect(page.locator(".rcx-sketch > svg")).to_have_count(2)
    expect(page.locator(".rcx-question").nth(1)).to_have_text(HOSTILE)
    frame = page.frame_locator("iframe")
    frame.locator("#list tr", has_text="=1+1").click()
    expect(frame.locator(".rcx-question")).to_have_text("=1+1")


def test_a_formula_stays_text_in_the_csv_and_nowhere_else_is_changed(found, tmp_path):
    found.save(tmp_path)
    with (tmp_path / "explanations.csv").open(encoding="utf-8-sig", newline="") as file:
        first, second, *_ = csv.DictReader(file)
    assert (second["question"], second["answer"], first["metadata"]) == ("'=1+1", "'@sum", '{"team": "red"}')
    assert float(first["top_share"]) == max(p.share for p in found[0].passages)
    assert found.to_frame()["question"][1] == "=1+1"
