// A report's list of answers. Only the rows in view and the chosen card are ever in the document.

const COLUMNS = {
  id: "id", question: "Question", answer: "Answer", cause: "Cause", risk: "Risk", verdict: "Verdict", share: "Top passage",
};
const PAGE = 50;
const $ = (id) => document.getElementById(id);
const rows = JSON.parse($("rows").textContent);
rows.forEach((row, place) => (row.place = place));
const wholeFile = new Promise((done) => addEventListener("DOMContentLoaded", done));
const blocks = (kind) => [...document.querySelectorAll(`#stored > .${kind}`)];
const picks = [...document.querySelectorAll(".pick")];
let collator; // made at its first use, since that is slow
const byText = (a, b) => (collator ??= new Intl.Collator(undefined, { numeric: true })).compare(a, b);
const counted = (rows) => String(rows.length).replace(/\B(?=(\d{3})+$)/g, ",");

// The risk column has one scale: percentages if any risk is calibrated, and otherwise ranks.
const calibrated = rows.some((row) => row.calibrated);
const scored = rows.filter((row) => row.risk !== undefined);
for (const row of scored) if (calibrated && !row.calibrated) row.risk = -1;
const risky = scored.filter((row) => row.risk >= 0).sort((a, b) => b.risk - a.risk);
risky.forEach((row, i) => (row.rank = i + 1));
const riskOf = (row) => (row.risk < 0 ? "–" : !row.rank ? "" : calibrated ? `${Math.round(100 * row.risk)}%` : `#${row.rank}`);

// What the list shows. Each entry of the browser's history holds one, so Back restores it.
const START = { pick: -1, search: "", verdict: "", field: "", value: "", column: risky.length ? "risk" : "place", descending: risky.length > 0 };
const state = { view: START, shown: PAGE, found: rows, chosen: undefined };

function unpack(block) {
  if (block.localName === "noscript") return block.textContent;
  const text = atob(block.textContent);
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).text();
}

async function blockOf(place) {
  const early = document.querySelector(`.riskiest[data-first="${place}"]`);
  if (early) return early;
  // A block is whole once the browser has reached a later one.
  if (!blocks("packed").some((block) => Number(block.dataset.first) > place)) await wholeFile;
  return blocks("packed").findLast((block) => Number(block.dataset.first) <= place);
}

async function cardOf(place) {
  const html = await unpack(await blockOf(place));
  // Our own markup, in which every text was escaped when the report was written.
  return new DOMParser().parseFromString(html, "text/html").getElementById(`answer-${place + 1}`);
}

let index;
const loadIndex = () => (index ??= wholeFile.then(() => Promise.all(blocks("searched").map(async (block) => {
  JSON.parse(await unpack(block)).forEach(([text, fields], i) => {
    const row = rows[Number(block.dataset.first) + i];
    row.fields = fields;
    row.text = [row.id, row.question, row.cause, ...row.verdict, text, ...fields.flat()].join(" ").toLowerCase();
  });
}))));
const valuesOf = (row, field) => {
  const own = row.fields.filter(([name]) => name === field).map(([, value]) => value);
  return own.length ? own : ["(none)"];
};

function say(message) {
  state.chosen = undefined;
  drawRows();
  d3.select("#cards").text("").append("p").attr("class", "rcx-card").attr("role", "status").text(message);
}

async function open(row) {
  state.chosen = row;
  const needed = state.found.indexOf(row) + 1;
  if (needed <= 5 * PAGE) state.shown = Math.max(state.shown, needed);
  drawRows();
  const card = await cardOf(row.place);
  if (state.chosen !== row) return;
  $("cards").replaceChildren(card);
  card.tabIndex = -1;
  if (!calibrated) d3.select(card).select(".rcx-rank").text(`Rank ${row.rank} of ${risky.length} in this log`);
  enliven(card);
  return card;
}

// Brings the top of a card into view, unless it is there already.
function reveal(card) {
  const top = card?.getBoundingClientRect().top;
  if (top < 0 || top > 0.6 * innerHeight) card.scrollIntoView();
}

// A report inside a notebook has no address of its own.
function remember(row, how) {
  if (location.protocol !== "about:") history[how](state.view, "", row ? `#answer-${row.place + 1}` : "#");
}

function drawValues({ field, value }) {
  const counts = new Map();
  for (const row of field ? rows : []) for (const own of new Set(valuesOf(row, field))) counts.set(own, (counts.get(own) ?? 0) + 1);
  d3.select("#value").property("hidden", !field).selectAll("option").data(["", ...[...counts.keys()].sort(byText)])
    .join("option").attr("value", String).text((own) => (own ? `${own.slice(0, 80)} (${counts.get(own)})` : "any value"));
  $("value").value = value;
}

async function show(view) {
  state.view = view;
  const { search, verdict, field, value, column, descending } = view;
  for (const name of ["search", "verdict", "field"]) if ($(name).value !== view[name]) $(name).value = view[name];
  if (search || field) await loadIndex();
  if (state.view !== view) return;
  drawValues(view);
  const terms = search.toLowerCase().split(/\s+/).filter(Boolean);
  const order = (a, b) => (typeof a === "number" ? a - b : byText(a, b));
  const blank = column === "cause" ? "" : -2;
  const { tag, group } = picks[view.pick]?.dataset ?? {};
  d3.select("#picked").property("hidden", view.pick < 0).text(`${picks[view.pick]?.textContent} ✕`);
  state.found = rows
    .filter((row) => (!tag || row.tags?.includes(tag)) && (group === undefined || row.group === group))
    .filter((row) => !verdict || row.verdict.includes(verdict) || row.tags?.includes("flagged") && verdict === "flagged")
    .filter((row) => (!value || valuesOf(row, field).includes(value)) && terms.every((term) => row.text.includes(term)))
    .sort((a, b) => (descending ? -1 : 1) * order(a[column] ?? blank, b[column] ?? blank));
  state.shown = PAGE;
  $("list").scrollTop = 0;
  drawRows();
}

const change = (part) => show({ ...state.view, ...part });
const focusList = () => document.querySelector('#list tr[tabindex="0"]')?.focus({ preventScroll: true });

async function choose(row, how = "pushState") {
  if (row !== state.chosen) {
    if (how === "pushState") remember(state.chosen, "replaceState");
    remember(row, how);
  }
  const card = await open(row);
  reveal(card);
  return card;
}

// Lists the answers behind one of the overview's buttons, riskiest first, whatever was searched for or sorted by.
async function pick(number) {
  remember(state.chosen, "replaceState");
  await show({ ...START, pick: number });
  remember(state.found[0], "pushState");
  if (state.found.length) await open(state.found[0]);
  $("panes").scrollIntoView();
  focusList();
}

function fillRow(row) {
  const line = d3.select(this);
  for (const name of ["id", "question", "answer", "cause"]) line.append("td").append("bdi").text(row[name]);
  line.append("td").text(riskOf(row));
  line.append("td").selectAll("span").data(row.verdict).join("span")
    .attr("class", "rcx-verdict").attr("data-verdict", String).text(String);
  line.append("td").text(row.top ? `[${row.top}] ${signed(row.share)}` : "");
}

// The list is one stop for Tab. The arrows move in it, and Enter goes to the card.
async function onKey(event, row) {
  const next = { ArrowDown: this.nextElementSibling, ArrowUp: this.previousElementSibling }[event.key];
  if (next || event.key === "Enter") event.preventDefault();
  if (event.key === "Enter") (await choose(row))?.focus({ preventScroll: true });
  if (next) await choose(d3.select(next).datum(), "replaceState").then(() => next.focus());
}

function drawRows() {
  const { found, shown, chosen, view: { column, descending } } = state;
  const listed = found.slice(0, shown);
  const stop = listed.includes(chosen) ? chosen : listed[0];
  d3.select("#list tbody").selectAll("tr").data(listed, (row) => row.place)
    .join((fresh) => fresh.append("tr").each(fillRow).on("click", (_, row) => choose(row)).on("keydown", onKey))
    .attr("aria-current", (row) => row === chosen).attr("tabindex", (row) => (row === stop ? 0 : -1));
  d3.select("#list").selectAll("th").attr("aria-sort", (name) => (name === column ? (descending ? "descending" : "ascending") : null));
  d3.select("#count").text(`${counted(found)} of ${counted(rows)}`);
  d3.select("#more").property("hidden", shown >= found.length);
}

// Opens what the address names: an answer by its place, as in #answer-3, or by its id.
async function followAddress() {
  await show({ ...START, ...history.state });
  const name = location.hash.slice(1);
  if (!name) return state.found.length ? open(state.found[0]) : say("There is no answer to show.");
  const row = rows[/^answer-([1-9]\d*)$/.exec(name)?.[1] - 1]
    ?? rows.find((own) => [encodeURI, encodeURIComponent].some((spell) => name === spell(own.id)));
  if (row) return reveal(await open(row));
  say(`This report has no answer at #${name}. Choose one from the list.`);
  reveal($("cards"));
}

d3.select("#list thead tr").selectAll("th").data(Object.keys(COLUMNS)).join("th")
  .append("button").attr("class", "rcx-label").text((name) => COLUMNS[name])
  .on("click", (_, column) => change({ column, descending: state.view.column === column && !state.view.descending }));
const verdicts = new Set(rows.some((row) => row.tags?.includes("flagged")) ? ["flagged"] : []);
for (const row of rows) row.verdict.forEach((verdict) => verdicts.add(verdict));
d3.select("#verdict").selectAll("option.found").data([...verdicts].sort()).join("option").text(String);
for (const name of ["search", "verdict", "value"]) $(name).addEventListener("input", () => change({ [name]: $(name).value }));
$("field").addEventListener("input", () => change({ field: $("field").value, value: "" }));
$("more").addEventListener("click", () => ((state.shown += PAGE), drawRows()));
$("picked").addEventListener("click", () => change({ pick: -1 }).then(focusList));
$("skip").addEventListener("click", () => ($("panes").scrollIntoView(), focusList()));
picks.forEach((button, number) => button.addEventListener("click", () => pick(number)));
addEventListener("popstate", followAddress);
history.scrollRestoration = "manual";
document.body.classList.add("live");
d3.select("#ranks").property("hidden", scored.every((row) => row.calibrated)).text(calibrated
  ? "A dash is a risk outside the validated range. Its card gives the reason."
  : "A risk such as #3 is an uncalibrated rank in this log; #1 is the riskiest.");
followAddress();
