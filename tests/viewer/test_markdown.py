"""An answer's Markdown: rendered, marked, and harmless."""

import re
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rag_circuits.viewer.markdown import answer_html, without_emphasis


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("Wait **60** days", "<strong>@</strong>"),
        ("60. 60\n62. x", '<li value="60">@</li>\n<li value="62">'),
        ("| a | b |\r\n|---|---|\r\n| 60 | c |", "@</td>"),
        ("- a\n\n  ```py\n  x = 60\n  ```", "<pre>x = @</pre>"),
        ("# Title\nUse `a*b*60`", "<code>a*b*@</code>"),
        ("See [60](javascript:x) and [this](https://a.example/é)", "(https://a.example/é)"),
        ("2*3*60 and **this**", "2*3*@ and **this**"),
        ("Call __init__ 60 times", "__init__"),
        ("| a |\n|---|\n| b | 60 |", "| b | @ |"),
    ],
)
def test_the_mark_stays_on_its_words(text, part):
    start = text.rindex("60")
    assert part.replace("@", '<mark class="rcx-marked">60</mark>') in answer_html(
        text, [range(start, start + 2)]
    )


PIECES = [
    "a",
    "b7",
    " ",
    "\n",
    "\n\n",
    "*",
    "**",
    "_",
    "`",
    "```",
    "- ",
    "> ",
    "# ",
    "|",
    "|-|",
    "\\",
    "&amp;",
    "~~",
]
PIECES += [
    "[",
    "]",
    "](u)",
    '](u "t")',
    "![i](u)",
    "<img src=x>",
    "<http://u>",
    "[r]: u",
    "\t",
    "\r\n",
    "---",
]


@settings(deadline=None, derandomize=True, max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_nothing_is_hidden_and_nothing_acts(text):
    html = str(answer_html(text, [range(2, 9)], list(enumerate(text))))
    assert not {*re.findall(r"<(\w+)", html)} & {"a", "img"}
    shown, typed = unescape(re.sub("<[^>]*>", "", html)), text
    if "<pre>" not in html:  # a block of code does not show its language
        assert [*filter(str.isalnum, shown)] == [*filter(str.isalnum, typed)]


@pytest.mark.parametrize(
    ("text", "quoted", "plain"),
    [
        ("It takes **60** days.", "60** days", "60 days"),
        ("It takes *sixty* or `60` ~~days~~.", "sixty* or `60` ~~days", "sixty or 60 days"),
        ("It takes __60 long__ days.", "long__ days", "long days"),
        ("需要**60天**以内。", "60天**以内", "60天以内"),
        ("It is 2**3**2, or **512** in all.", "2**3**2, or **512", "2**3**2, or 512"),
        ("Set `a**b` in my_file_name.", "a**b` in my_file_name", "a**b in my_file_name"),
    ],
)
def test_quoted_words_lose_their_markup_and_keep_their_own_signs(text, quoted, plain):
    start = text.index(quoted)
    assert without_emphasis(text, start, start + len(quoted)) == plain


def test_bold_is_rendered_in_a_script_without_spaces():
    assert "<strong>60天</strong>" in answer_html("需要**60天**以内。")
