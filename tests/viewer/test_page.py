"""The report and a notebook's output, in Chromium."""

import csv
from dataclasses import replace

import pytest
from known_answers import known
from playwright.sync_api import expect

import rag_circuits as rc
from rag_circuits.explainer.explained_log import Explanations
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
    riskiest = sorted((found[i] for i in (0, 1, 3)), key=lambda why: (why.outcome != "flagged", -why.risk))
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
    expect(page.locator(".rcx-metric").first).to_be_hidden()
    page.get_by_text("The whole answer's graph, and its metrics").click()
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


def test_the_report_opens_before_its_cards_have_been_read(found, page, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_PLAIN", 0)
    found.save(tmp_path)
    start, _, _ = (tmp_path / "report.html").read_text(encoding="utf-8").partition('<div id="stored">')
    (tmp_path / "start.html").write_text(start, encoding="utf-8")
    page.goto((tmp_path / "start.html").as_uri())
    expect(page.locator("#list tbody tr")).to_have_count(4)
    riskiest = max((found[i] for i in (0, 1, 3)), key=lambda why: (why.outcome == "flagged", why.risk))
    expect(page.locator("#cards .rcx-question")).to_have_text(riskiest.example.question)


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
    for fold in page.locator(".rcx-whole > summary").all():
        fold.click()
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


@pytest.fixture(scope="module")
def long_answers(chat_tokenizer, tmp_path_factory):
    "The address of a report on twelve long answers. The riskiest is the last."
    causes = ["none", "contradiction", "evidence_dropped"] * 4
    items = [
        known(chat_tokenizer, f"{n:032x}", cause, risk=n / 20, user={"thumbs_down": n in (1, 5)})
        for n, cause in enumerate(causes[:11])
    ]
    items.append(known(chat_tokenizer, "b 2", "contradiction", passage="Ask the harbourmaster.", risk=0.9))
    Explanations(items).save(folder := tmp_path_factory.mktemp("long"))
    return (folder / "report.html").as_uri()


def visit(page, address, width=1280):
    page.set_viewport_size({"width": width, "height": 720})
    page.goto(address)
    expect(page.locator("#cards > [data-live]")).to_be_visible()
    return page.locator("#list tbody tr"), page.locator("#cards > section")


def test_the_first_screen_names_the_problem_and_markdown_is_rendered(long_answers, page):
    visit(page, long_answers)
    expect(page.locator("h1")).to_have_text("In 5 of 12 answers (42%), the model contradicted a passage.")
    assert "".join(page.locator(".rcx-markdown li strong .rcx-marked").all_text_contents()) == "60 days"


def test_search_covers_passages_causes_and_fields_and_any_field_filters(long_answers, page):
    rows, _ = visit(page, long_answers)
    for words, count in {"harbourmaster": 1, "evidence dropped": 3, "thumbs_down true": 2, "": 12}.items():
        page.fill("#search", words)
        expect(rows).to_have_count(count)
    page.select_option("#field", "user.thumbs_down")
    for value, count in {"true": 2, "(none)": 1, "false": 9}.items():
        page.select_option("#value", value)
        expect(rows).to_have_count(count)
    page.select_option("#verdict", "flagged")
    expect(rows).to_have_count(5)


def test_a_click_on_the_answer_that_opened_by_itself_puts_its_id_in_the_address(long_answers, page):
    rows, card = visit(page, long_answers)
    assert page.url == long_answers
    rows.first.click()
    expect(page).to_have_url(f"{long_answers}#b%202")
    page.goto(f"{long_answers}#answer-99")
    expect(page.locator("#cards")).to_contain_text("no answer at #answer-99")
    for name, number in [("answer-3", 3), ("b 2", 12), (f"{4:032x}", 5)]:
        page.goto(f"{long_answers}#{name}")
        expect(card).to_have_id(f"answer-{number}")


def test_a_link_finds_its_answer_after_the_log_is_reordered(chat_tokenizer, page, tmp_path):
    ids = ["answer-2", "what? 50% #1 é", "list", ""]
    items = [known(chat_tokenizer, id) for id in ids]
    Explanations(items).save(tmp_path)
    rows, card = visit(page, (tmp_path / "report.html").as_uri())
    links = []
    for row in rows.all():
        row.click()
        links.append(page.url)
    Explanations(items[::-1]).save(tmp_path)
    page.reload()
    for id, link in zip(ids, links, strict=True):
        page.goto(link)
        expect(card.locator(".rcx-question")).to_have_text(f"What about {id}?")


def test_back_opens_only_answers_that_were_chosen(long_answers, page):
    rows, card = visit(page, long_answers)
    rows.last.click()
    page.get_by_role("button", name="Let the evidence reach the prompt").click()
    expect(card).to_have_id("answer-9")
    page.go_back()
    expect(card).to_have_id("answer-1")
    expect(rows).to_have_count(12)
    page.go_back()
    expect(page.locator("#cards")).to_have_text("Choose an answer from the list.")
    assert page.url == long_answers
    page.go_forward()
    expect(card).to_have_id("answer-1")


def test_a_reload_keeps_the_search_the_filters_the_order_and_the_answer(long_answers, page):
    rows, card = visit(page, long_answers)
    page.fill("#search", "thumbs_down true")
    expect(rows).to_have_count(2)
    page.reload()
    expect(rows).to_have_count(2)
    page.select_option("#field", "user.thumbs_down")
    page.select_option("#value", "true")
    page.get_by_role("button", name="Risk").click()
    rows.last.click()
    page.reload()
    expect(rows.locator("td:nth-child(5)")).to_have_text(["5%", "25%"])
    expect(page.locator("#search")).to_have_value("thumbs_down true")
    expect(page.locator("#value")).to_have_value("true")
    expect(card).to_have_id("answer-6")


def test_a_card_goes_when_the_search_no_longer_matches_it(long_answers, page):
    rows, card = visit(page, long_answers)
    rows.last.click()
    page.fill("#search", "harbourmaster")
    expect(card).to_have_id("answer-12")
    page.fill("#search", "no such words")
    expect(page.locator("#cards")).to_have_text("No answer matches.")
    page.go_back()
    expect(card).to_have_id("answer-1")
    expect(page.locator("#search")).to_have_value("")


@pytest.mark.parametrize("plain", [0, 100])
def test_an_answer_that_followed_a_stale_passage_is_first_and_marked(
    chat_tokenizer, page, tmp_path, monkeypatch, plain
):
    monkeypatch.setattr(report, "_PLAIN", plain)
    stale = known(chat_tokenizer, "stale", risk=0.01)
    finding = replace(stale.diagnosis.finding, cause="conflict", passage=0)
    stale = replace(stale, diagnosis=replace(stale.diagnosis, finding=finding))
    Explanations([known(chat_tokenizer, "sound", risk=0.3), stale]).save(tmp_path)
    rows, card = visit(page, (tmp_path / "report.html").as_uri())
    expect(rows.first.locator(".rcx-verdict")).to_have_text(["supported", "flagged"])
    expect(card).to_have_id("answer-2")
    expect(card.locator("[data-verdict=flagged]")).to_be_visible()
    expect(card.locator(".rcx-passage").first).to_contain_text("looks out of date")


def test_an_action_lists_all_its_answers_riskiest_first(long_answers, page):
    rows, _ = visit(page, long_answers)
    page.locator("th button").first.click()
    page.fill("#search", "harbourmaster")
    page.select_option("#verdict", "supported")
    page.get_by_role("button", name="Let the evidence reach the prompt").click()
    expect(rows.locator("td:nth-child(5)")).to_have_text(["40%", "25%", "10%"])
    expect(page.locator("#search")).to_have_value("")


def test_a_card_opens_at_its_question_and_no_id_or_cause_is_cut(long_answers, page):
    rows, _ = visit(page, long_answers)
    page.evaluate("scrollTo(0, 1e5)")
    expect(page.locator(".rcx-question")).not_to_be_in_viewport()
    rows.nth(3).dispatch_event("click")
    expect(page.locator("#answer-8 .rcx-question")).to_be_in_viewport(ratio=1)
    cells = rows.locator("td:is(:nth-child(1), :nth-child(4))")
    fits = """all => all.every(cell => getComputedStyle(cell.firstChild).overflow == "visible"
        && cell.firstChild.getBoundingClientRect().right <= cell.getBoundingClientRect().right)"""
    assert cells.evaluate_all(fits)


def test_the_keyboard_goes_from_an_action_to_the_list_and_to_a_card(long_answers, page):
    rows, card = visit(page, long_answers)
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(rows.first).to_be_focused()
    page.get_by_role("button", name="Let the evidence reach the prompt").press("Enter")
    expect(card).to_have_id("answer-9")
    expect(rows.first).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(rows.nth(1)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#answer-6")).to_be_focused()


def test_an_answers_tokens_are_one_stop_for_the_keyboard(found, page, tmp_path):
    found.save(tmp_path)
    visit(page, (tmp_path / "report.html").as_uri() + "#b")[1].focus()
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("[data-token]").nth(1)).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("[data-token]:focus")).to_have_count(0)


def test_dark_menus_and_a_phones_graph_can_be_read(long_answers, page):
    page.emulate_media(color_scheme="dark")
    page.add_init_script("Object.defineProperty(navigator, 'maxTouchPoints', {value: 5})")
    visit(page, long_answers, 390)
    for name in ("#verdict", "#verdict option"):
        expect(page.locator(name).first).to_have_css("background-color", "rgb(28, 32, 39)")
    page.locator(".rcx-whole > summary").click()
    graph = page.locator(".rcx-sketch > svg")
    assert 11 * graph.evaluate("svg => svg.getScreenCTM().a") > 10.5
    swipe = """svg => ["touchstart", "touchmove"].every((type, i) => svg.dispatchEvent(new TouchEvent(type, {
        cancelable: true, changedTouches: [new Touch({identifier: 1, target: svg, clientY: 50 * i})]})))"""
    assert graph.evaluate(swipe) and page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_risk_column_has_one_scale(chat_tokenizer, page, tmp_path):
    odd = known(chat_tokenizer, "a", risk=0.9, outside="too long")
    for items, column in [([odd, known(chat_tokenizer, "b")], ["50%", "–"]), ([odd], ["#1"])]:
        Explanations(items).save(tmp_path)
        rows, _ = visit(page, (tmp_path / "report.html").as_uri())
        expect(rows.locator("td:nth-child(5)")).to_have_text(column)


def test_groups_get_their_difference_and_their_own_advice(chat_tokenizer, page, tmp_path):
    causes = {"v1": "contradiction", "v2": "none"}
    items = [
        known(chat_tokenizer, f"q{n}", own, version=name) for name, own in causes.items() for n in range(2)
    ]
    Explanations(items).save(tmp_path, group_by="version")
    visit(page, (tmp_path / "report.html").as_uri())
    expect(page.locator(".change")).to_contain_text(
        "v2 against v1. It looks better, but 2 questions are too few"
    )
    advice = page.get_by_text("Ask it to quote the passage").locator("visible=true")
    expect(advice).to_have_count(2)  # for the whole log, and for v1
    page.locator(".advised > div", has_text="for v1").get_by_role("button", name="Check the model").click()
    page.reload()
    expect(page.locator("#picked")).to_contain_text("v1: Check the model")
    page.locator("#picked").click()
    page.locator("#list tbody tr").nth(2).click()
    assert page.url.endswith("#q0?copy=2")
    page.reload()
    expect(page.locator("#cards > section")).to_have_id("answer-3")
