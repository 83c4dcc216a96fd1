"""A circuit's drawing in Chromium: alone, and on a report's card."""

from dataclasses import replace

import pytest
from invented_circuits import ANSWER, DIAGRAM, EXAMPLE, explained, unsourced
from playwright.sync_api import expect

from rag_circuits.core.diagram import CircuitEdge
from rag_circuits.core.example import Passage
from rag_circuits.viewer.circuit import diagram_html
from rag_circuits.viewer.page import write_report

HOSTILE = "<img src=x onerror=\"document.title = 'run'\"></svg></script>"
# What is wrong with a drawing: boxes that overlap or overflow, and edges that miss a box or pass behind one.
FAULTS = """drawing => {
  const faults = [];
  const nodes = [...drawing.querySelectorAll(".rcx-node")];
  const area = (node) => node.getBoundingClientRect();
  const holds = (box, { x, y }, margin) =>
    x > box.left - margin && x < box.right + margin && y > box.top - margin && y < box.bottom + margin;
  for (const node of nodes) {
    const box = area(node);
    if (node.scrollHeight > node.clientHeight + 1 || box.right > innerWidth) faults.push("cut");
    const corner = { x: box.left + 3, y: box.top + 3 };
    if (nodes.some((other) => other !== node && holds(area(other), corner, 0))) faults.push("overlap");
  }
  for (const path of [...drawing.querySelectorAll("path")].filter((edge) => edge.checkVisibility())) {
    const length = path.getTotalLength();
    const at = (part) => path.getPointAtLength(part * length).matrixTransform(path.getScreenCTM());
    path.dataset.nodes.split(" ").forEach((id, end) => {
      if (!holds(area(nodes.find((node) => node.dataset.node === id)), at(end), 4)) faults.push("loose");
    });
    for (let part = 0.05; part < 0.95; part += 0.05) {
      if (nodes.some((node) => holds(area(node), at(part), -3))) faults.push("hidden");
    }
  }
  return faults;
}"""


def largest():
    "Thirty nodes, some with names far longer than a box is wide."
    cues = [replace(DIAGRAM.nodes[6], id=id, name="请假天数" * (id - 12)) for id in range(13, 22)]
    units = [replace(DIAGRAM.nodes[11], id=id, role="W" * 4 * id) for id in range(22, 30)]
    looks = [CircuitEdge(cue.id, 1 + cue.id % 3, 0.1, "look") for cue in cues]
    values = [CircuitEdge(unit.id, 0, 0.0, "value") for unit in units]
    return replace(DIAGRAM, nodes=(*DIAGRAM.nodes, *cues, *units), edges=(*DIAGRAM.edges, *looks, *values))


def test_every_edge_meets_its_boxes_and_no_text_is_cut_at_any_width(page):
    word_alone = replace(DIAGRAM, nodes=DIAGRAM.nodes[:1], edges=())
    diagrams = [DIAGRAM, largest(), unsourced(0, 3), word_alone]
    page.set_content("".join(diagram_html(diagram, EXAMPLE, ANSWER) for diagram in diagrams))
    for width in (390, 640, 800, 1200):
        page.set_viewport_size({"width": width, "height": 700})
        for diagram, drawing in zip(diagrams, page.locator(".rcx-drawing").all(), strict=True):
            assert drawing.locator("> svg:visible > path").count() == len(diagram.edges)
            assert drawing.evaluate(FAULTS) == []


def test_the_drawing_and_its_marks_need_no_script(browser):
    page = browser.new_page(java_script_enabled=False, viewport={"width": 800, "height": 700})
    page.set_content(diagram_html(replace(DIAGRAM, stand_in=True), EXAMPLE, ANSWER))
    kinds = ("cue", "source", "heads", "unit", "word")
    lefts = [page.locator(f"[data-kind={kind}] .rcx-node").first.bounding_box()["x"] for kind in kinds]
    assert lefts == sorted(set(lefts))
    expect(page.locator("[data-node='2']")).to_have_text(
        "3 heads in layers 19 to 23 read [1] predicted −3.1 measured −3.4"
    )
    heavy, light, against, look = (
        page.locator(f".rcx-wide [data-nodes='{ends}']") for ends in ("2 0", "1 0", "3 0", "6 2")
    )
    assert float(heavy.get_attribute("stroke-width")) > 2 * float(light.get_attribute("stroke-width"))
    expect(heavy).to_have_css("stroke", "rgba(230, 159, 0, 0.85)")
    expect(against).to_have_css("stroke", "rgba(139, 108, 230, 0.85)")
    expect(heavy).to_have_css("stroke-dasharray", "none")
    expect(look).to_have_css("stroke-dasharray", "6px, 3px")
    expect(page.locator(".rcx-question [data-mark=cue]")).to_have_text(["How many", "carry over", "UK"])
    expect(page.locator(".rcx-passage [data-mark=source]")).to_have_text(["10 days", "5 days"])
    expect(page.locator(".rcx-circuit")).to_contain_text("circuit of a stand-in, me/toy")
    page.close()


def test_text_stays_text_in_a_drawing(page):
    nodes = tuple(replace(node, name=HOSTILE, role=HOSTILE, details=(HOSTILE,)) for node in DIAGRAM.nodes)
    diagram = replace(DIAGRAM, summary=HOSTILE, against=HOSTILE, model=HOSTILE, stand_in=True, nodes=nodes)
    example = replace(EXAMPLE, question=HOSTILE, passages=(Passage(HOSTILE, HOSTILE, HOSTILE),) * 2)
    page.set_content(diagram_html(diagram, example, HOSTILE))
    page.locator(".rcx-node").first.click()
    expect(page.locator(".rcx-opened li").first).to_have_text(HOSTILE)
    expect(page.locator(".rcx-question")).to_have_text(HOSTILE)
    assert not page.locator("img").count()


def marked_in(page, selector):
    return "".join(page.locator(selector).all_text_contents())


@pytest.mark.parametrize("traced", [True, False])
def test_a_card_has_the_circuit_beside_its_first_wrong_words(chat_tokenizer, page, tmp_path, traced):
    shown = explained(chat_tokenizer)
    write_report(tmp_path / "report.html", [shown if traced else replace(shown, trace=None)], title="log")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".rcx-span:has(+ .rcx-circuit) mark")).to_have_text("10 days")
    expect(page.locator(".rcx-story")).to_contain_text("'10 days' was copied from [1]")
    page.locator("#cards details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    assert "*" not in page.locator("#panes").inner_text()

    if traced:  # shading the words again must keep their marks
        page.get_by_role("button", name="sentence", exact=True).click()
    assert marked_in(page, ".rcx-passage [data-mark~=source]") == "10 days5 days"
    assert marked_in(page, ".rcx-passage [data-mark~=cue]") == "carry overUK"
    assert marked_in(page, ".rcx-passage [data-mark~=expected]") == "5 days"
    assert marked_in(page, ".rcx-question [data-mark]") == "How manycarry overUK"

    page.locator("[data-node='4']").click()
    assert marked_in(page, "[data-mark].rcx-lit") == "10 days"
    expect(page.locator(".rcx-wide .rcx-lit")).to_have_count(2)
    page.locator("[data-node='2']").press("Enter")
    expect(page.locator(".rcx-opened")).to_contain_text("Layer 21, head 0")
