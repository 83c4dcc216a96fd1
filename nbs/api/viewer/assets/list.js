// A report's list of answers. Only the rows in view and the chosen card are ever in the document.

const COLUMNS = {
  id: "id", question: "Question", answer: "Answer", cause: "Cause", risk: "Risk", verdict: "Verdict", share: "Top passage",
};
const PAGE = 100;
const rows = JSON.parse(d3.select("#rows").text()).map((row, place) => ({ ...row, place }));
const plain = [...document.querySelectorAll("#cards > section")];
const packed = [...document.querySelectorAll("script.packed")];
const risky = rows.filter((row) => row.risk !== undefined).sort((a, b) => b.risk - a.risk);
risky.forEach((row, i) => (row.rank = i + 1));
const state = { column: risky.length ? "risk" : "place", descending: risky.length > 0, shown: PAGE, found: rows };
const collator = new Intl.Collator(undefined, { numeric: true });

async function cardOf(place) {
  if (place < plain.length) return plain[place].cloneNode(true);
  const block = packed.findLast((element) => Number(element.dataset.first) <= place);
  const bytes = Uint8Array.from(atob(block.textContent), (character) => character.charCodeAt(0));
  const html = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  // Our own markup, in which every text was escaped when the report was written.
  return new DOMParser().parseFromString(html, "text/html").getElementById(`answer-${place + 1}`);
}

async function open(row) {
  state.chosen = row;
  drawRows();
  const card = await cardOf(row.place);
  if (state.chosen !== row) return;
  document.getElementById("cards").replaceChildren(card);
  d3.select(card).select(".rcx-rank").text(`Rank ${row.rank} of ${risky.length} in this log`);
  enliven(card);
}

function filter() {
  const terms = d3.select("#search").property("value").toLowerCase().split(/\s+/).filter(Boolean);
  const verdict = d3.select("#verdict").property("value");
  const text = (row) => (row.text ??= [row.id, row.question, row.answer, row.more].join(" ").toLowerCase());
  const { column, descending } = state;
  const order = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  const blank = column === "cause" ? "" : -2;
  const { tag, group } = state.picked ?? {};
  state.found = rows
    .filter((row) => (!tag || row.tags?.includes(tag)) && (group === undefined || row.group === group))
    .filter((row) => (!verdict || row.verdict.includes(verdict)) && terms.every((term) => text(row).includes(term)))
    .sort((a, b) => (descending ? -1 : 1) * order(a[column] ?? blank, b[column] ?? blank));
  state.shown = PAGE;
  drawRows();
}

// Narrows the list to the answers behind one of the overview's buttons; with none, shows all again.
function pick(button) {
  state.picked = button?.dataset;
  d3.select("#picked").property("hidden", !button).text(`${button?.textContent} ✕`);
  filter();
  if (button && state.found.length) open(state.found[0]).then(() => document.getElementById("panes").scrollIntoView());
}

function fillRow(row) {
  const line = d3.select(this);
  for (const name of ["id", "question", "answer", "cause"]) line.append("td").append("bdi").text(row[name]);
  line.append("td").text(row.calibrated ? `${Math.round(100 * row.risk)}%` : row.rank && `#${row.rank}`);
  line.append("td").selectAll("span").data(row.verdict).join("span")
    .attr("class", "rcx-verdict").attr("data-verdict", String).text(String);
  line.append("td").text(row.top ? `[${row.top}] ${signed(row.share)}` : "");
}

function drawRows() {
  const { found, shown, column, descending } = state;
  d3.select("#list tbody").selectAll("tr").data(found.slice(0, shown), (row) => row.place)
    .join((fresh) => fresh.append("tr").attr("tabindex", 0).each(fillRow))
    .attr("aria-current", (row) => row === state.chosen)
    .on("click keydown", (event, row) => {
      if (event.type === "keydown" && event.key !== "Enter") return;
      if (location.protocol !== "about:") history.replaceState(null, "", `#answer-${row.place + 1}`);
      open(row);
    });
  d3.select("thead").selectAll("th").attr("aria-sort", (name) => (name === column ? (descending ? "descending" : "ascending") : null));
  d3.select("#count").text(`${found.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`);
  d3.select("#more").property("hidden", shown >= found.length);
}

const linked = () => rows[Number(location.hash.replace("#answer-", "")) - 1];
d3.select("thead tr").selectAll("th").data(Object.keys(COLUMNS)).join("th")
  .append("button").attr("class", "rcx-label").text((name) => COLUMNS[name])
  .on("click", (_, column) => {
    Object.assign(state, { column, descending: state.column === column && !state.descending });
    filter();
  });
d3.select("#verdict").on("change", filter).selectAll("option.found")
  .data([...new Set(rows.flatMap((row) => row.verdict))].sort()).join("option").text(String);
d3.select("#search").on("input", filter);
d3.select("#more").on("click", () => ((state.shown += PAGE), drawRows()));
d3.select(window).on("hashchange", () => linked() && open(linked()));
d3.select("body").classed("live", true);
d3.select("main").selectAll(".pick").on("click", (event) => pick(event.currentTarget));
d3.select("#picked").on("click", () => pick(null));
d3.select("#ranks").property("hidden", risky.every((row) => row.calibrated));
filter();
if (rows.length) open(linked() ?? state.found[0]);
