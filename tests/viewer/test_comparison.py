"""The page that compares two runs, in Chromium."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from known_answers import known
from playwright.sync_api import expect

import rag_circuits as rc
from rag_circuits.explainer.explained_log import Explanations

RELEASED = Path(__file__).parents[1] / "data/releases/2fd79f6/stored"
HOSTILE = "<img src=x onerror=\"document.title = 'run'\">"


def test_a_changed_answer_has_its_gold_its_passages_and_links_to_both_reports(chat_tokenizer, page, tmp_path):
    def answer(cause, question, passage="Cancel 30 days ahead."):
        why = known(chat_tokenizer, "a #1", cause, question, passage=passage)
        return replace(why, example=replace(why.example, gold=f"30 days {HOSTILE}"))

    runs = tmp_path / "runs"
    Explanations([answer("none", "First?"), answer("contradiction", "Second?", HOSTILE)]).save(runs / "v #1")
    Explanations([answer("none", "First?"), answer("none", "Second?")]).save(runs / "v2")
    rc.compare(runs / "v #1", runs / "v2/explanations.jsonl", runs / "change")
    moved = Path(shutil.move(runs, tmp_path / "moved"))

    page.goto((moved / "change/comparison.html").as_uri())
    expect(page.locator(".gold .rcx-text")).to_have_text(f"30 days {HOSTILE}")
    expect(page.locator(".rcx-passage:visible")).to_have_count(4)
    expect(page.locator(".rcx-passage", has_text="only old")).to_contain_text(HOSTILE)
    expect(page.locator(".rcx-passage", has_text="only new")).to_contain_text("Cancel 30 days ahead.")
    for side, verdict in {"old": "contradicted", "new": "supported"}.items():
        page.get_by_role("link", name=f"open in the {side} report").click()
        expect(page.locator("#cards .rcx-question")).to_have_text("Second?")
        expect(page.locator("#cards .rcx-verdict").first).to_have_text(verdict)
        page.go_back()


def test_a_releases_runs_compare_in_the_same_format_and_link_to_no_missing_report(page, tmp_path):
    rc.compare(RELEASED / "before", RELEASED / "after", tmp_path)
    saved = json.loads((tmp_path / "comparison.json").read_bytes())
    old = saved["fixed"][0]["old"]
    assert saved["version"] == 1 and "reports" not in saved
    assert old.keys() >= {"id", "answer", "verdict", "correct", "spans", "outcome", "cause", "summary"}
    page.goto((tmp_path / "comparison.html").as_uri())
    expect(page.locator(".rcx-passage:visible", has_text=old["passages"][0]["text"]).first).to_be_visible()
    assert not page.locator("a").count()
