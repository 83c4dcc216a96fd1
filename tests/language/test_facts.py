"""Passages become facts that can be read alone, and none of their text is lost."""

import json
import pprint
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rag_circuits.core.example import Passage
from rag_circuits.language.facts import facts_in, size_of


def read(text, title=""):
    return [([each.text for each in fact.headings], fact.text) for fact in facts_in([Passage(text, title)])]


@pytest.mark.parametrize("passage", [("Leave: UK\nYou get 25 days.", ""), ("You get 25 days.", "Leave: UK")])
def test_a_sentence_keeps_its_title(passage):
    assert read(*passage)[-1] == (["Leave: UK"], "You get 25 days.")


def test_a_section_heading_holds_until_the_next():
    facts = read("# Plans\n## Team\nIt costs $5.\n## Business\nIt costs $9.")
    assert facts[2] == (["Plans", "Team"], "It costs $5.")
    assert facts[4] == (["Plans", "Business"], "It costs $9.")


@pytest.mark.parametrize(
    "table",
    [
        "| Plan | Storage |\n|---|---|\n| Team | 250 GB |\n| Business | 900 GB |",
        "Plan | Storage\r\n:-- | --:\r\nTeam | **250 GB**\r\nBusiness | 900 GB\r\n",
        "<table><tr><th>Plan</th><th>Storage</th></tr><tr><td>Team</td><td>250&nbsp;GB</td></tr>"
        "<tr><td>Business</td><td><b>900 GB</b></td></tr></table>",
        "<TABLE>\n<TR><TD>Plan</TD><TD>Storage</TD>\n<TR><TD>Team</TD><TD>250 GB</TD>\n"
        "<TR><TD>Business</TD><TD>900 GB</TD>",
    ],
)
def test_a_row_names_its_columns(table):
    rows = [text for _, text in read(table, "Limits")[1:]]
    assert rows == ["Plan: Team; Storage: 250 GB", "Plan: Business; Storage: 900 GB"]


def test_a_cell_that_spans_rows_is_in_each():
    table = (
        "<table><tr><th>Zone</th><th>Pass</th><th>Price</th></tr>"
        '<tr><td rowspan="2">Europe</td><td>Day</td><td>£2</td></tr>'
        "<tr><td>Week</td><td>£10</td></tr></table>"
    )
    assert read(table, "Roaming")[-1][1] == "Zone: Europe; Pass: Week; Price: £10"


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_a_json_object_keeps_its_parent_and_its_place(indent):
    result = {"customer": "Ada {x}", "invoices": [{"id": 7, "is_paid": True}, {"id": 8, "is_paid": False}]}
    text = f"Result: {json.dumps(result, indent=indent)}"
    last = facts_in([Passage(text)])[-1]
    assert last.text == "invoices - id: 8; is paid: no"
    assert last.headings[-1].text == "customer: Ada {x}"
    assert json.loads(text[last.start : last.end]) == result["invoices"][1]


@pytest.mark.parametrize("printed", [str, lambda value: pprint.pformat(value, width=70, sort_dicts=False)])
def test_a_dict_that_python_printed_reads_as_its_json_does(printed):
    notes = ["Ada's, {paid}: None", "C:\\new", "two\nlines", "5\xa0kg"]
    result = {"open": True, "fee": -4.5, "notes": notes, "rows": [{"id": 7, "paid": False, "due": None}]}
    text = f"It's here: {printed(result)} That's all."
    assert read(text) == read(f"It's here: {json.dumps(result)} That's all.")
    row = facts_in([Passage(text)])[-2]
    assert text[row.start : row.end] == "{'id': 7, 'paid': False, 'due': None}"


def test_a_printed_dict_with_other_objects_loses_nothing():
    texts = " ".join(text for _, text in read("{'at': date(2026, 1, 9), 'row': {'note': 'a \"big\" one'}}"))
    assert all(part in texts for part in ("2026", "note: a 'big' one"))


def test_a_null_is_neither_yes_nor_no_and_keys_are_words():
    [(_, text)] = read('{"outdoorSeating": null, "WiFi": false, "free_extras": []}')
    assert text == "outdoor seating: not set; WiFi: no; free extras: none"


def test_json_that_was_cut_short_loses_nothing():
    texts = " ".join(text for _, text in read('{"owner": "Ada", "rows": [{"id": 7}, {"id": 8, "state": "la'))
    assert all(part in texts for part in ("Ada", "id: 7", "8", "la"))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_lines_from_a_pdf_are_joined(newline):
    lines = [
        "Refunds",
        "Tickets are reim-",
        "bursed within",
        "ten days.",
        "- Bring a receipt",
        "- Keep it dry",
    ]
    texts = [text for _, text in read(newline.join(lines))]
    assert texts == ["Refunds", "Tickets are reimbursed within ten days.", "Bring a receipt", "Keep it dry"]


@pytest.mark.parametrize("text", [", ".join(f"item{n}" for n in range(400)), "长" * 900, "x" * 5000])
def test_a_long_sentence_is_cut_in_pieces_that_hold_all_of_it(text):
    facts = facts_in([Passage(text)])
    assert max(size_of(fact.text) for fact in facts) <= 80
    assert "".join(fact.text for fact in facts).replace(" ", "") == text.replace(" ", "")


@settings(max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(["word", "7", ". ", "\n", "|", "---", "{", "}", '"a": ', "# ", " ", "- "])))
def test_no_word_is_dropped(parts):
    text = "".join(parts)
    kept = " ".join(fact.text for fact in facts_in([Passage(text)]))
    is_table = re.search(r"-\s*\||\|\s*-", text)  # a header with no rows says nothing
    assert is_table or kept.count("word") >= text.count("word")
