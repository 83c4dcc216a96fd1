import json
from pathlib import Path

import pytest

from rag_circuits.report.claims import Claim, claim_in_words, claims_table, count_claims
from rag_circuits.report.notebook import GUO, Caption
from rag_circuits.stats.bootstrap import Estimate

PAGES = sorted(Path(__file__).parents[2].glob("nbs/paper/*.ipynb"))
STRONG = Estimate(0.7, 0.65, 0.75, 200, p=0)


def claim(name, raw=STRONG, **fields):
    return Claim(topic="toy", claim=name, raw=raw, direction=1, smaller_class=50, **fields)


def test_the_count_leaves_out_repeats_flawed_tests_and_effects_of_length():
    table = claims_table(
        [
            claim("real", substitute="another graph"),
            claim("repeat", uncounted="the same finding"),
            claim("flawed", flaw="it could not fail"),
            claim("length", adjusted=Estimate(0.5, 0.47, 0.53, 200, p=1)),
        ]
    )
    assert count_claims(table) == (
        "We count 3 of that paper's claims: 1 holds, 1 is smaller than claimed, and 1 is not testable. "
        "What holds was tested only on a substitute for the paper's own experiment."
    )
    assert claim_in_words(table, "length").endswith("(AUROC 0.50 [0.47, 0.53], N = 200).")
    assert claim_in_words(table, "flawed") == "The claim is not testable here: it could not fail."


def test_an_uncounted_test_still_tightens_the_correction():
    marginal = claim("marginal", Estimate(0.58, 0.505, 0.655, 200, p=0.04))
    other = claim("other", Estimate(0.5, 0.4, 0.6, 200, p=1), uncounted="ours")
    assert claims_table([marginal])["verdict"][0] == "holds"
    assert claims_table([marginal, other])["verdict"][0].startswith("inconclusive")


def test_an_effect_below_the_papers_size_says_so():
    table = claims_table([claim("large", effect=0.4), claim("small", effect=0.22)])
    assert list(table["verdict"]) == ["holds at a smaller size", "holds"]


def test_a_run_with_no_rows_claims_nothing():
    table = claims_table([])
    assert count_claims(table) == "This run tests none of that paper's claims."
    assert claim_in_words(table, "any") == "This run lacks the rows that test the claim."


def test_a_caption_has_its_number_and_its_commands():
    caption = str(Caption(page="layers", number="2", paper=GUO, text="Two\n    lines."))
    assert caption.startswith("**Figure 2 of Guo et al., redrawn.** Two lines.")
    assert "`rag-circuits reproduce --profile cpu --only layers -p model NAME`" in caption
    assert "NAME" not in str(Caption(page="article", number="A1", text="Fixed.", setting=""))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_every_stored_figure_is_followed_by_a_caption_that_names_its_page(path):
    cells = json.loads(path.read_bytes())["cells"]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    page = path.stem.partition("_")[2]
    for output, following in zip(outputs, [*outputs[1:], {}], strict=False):
        if "image/png" in output:
            caption = "".join(following.get("text/markdown", ""))
            assert caption.startswith("**Figure ") and f"--only {page}`" in caption
