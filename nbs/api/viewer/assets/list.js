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

const isFlagged = (row) => Number(row.tags?.includes("flagged") ?? false);

// `opened` is the answer on show. It is also `chosen` if the reader picked it, and only then is it in the address.
const state = { view: START, shown: PAGE, listed: rows, opened: undefined, chosen: undefined };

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
  const values = row.fields.filter(([name]) => name === field).map(([, value]) => value);
  return values.length ? values : ["(none)"];
};

function say(message) {
  state.opened = undefined;
  drawRows();
  d3.select("#cards").text("").append("p").attr("class", "rcx-card").attr("role", "status").text(message);
}

async function open(row) {
  state.opened = row;
  const needed = state.listed.indexOf(row) + 1;
  if (needed <= 5 * PAGE) state.shown = Math.max(state.shown, needed);
  drawRows();
  const card = await cardOf(row.place);
  if (state.opened !== row) return;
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

const openFirst = () => (state.listed.length ? open(state.listed[0]) : say("No answer matches."));

// A report inside a notebook has no address of its own.
function remember(how) {
  if (location.protocol !== "about:") history[how](null, "", writeAddress(rows, state.view, state.chosen));
}

function drawValues({ field, value }) {
  const counts = new Map();
  for (const row of field ? rows : []) {
    for (const name of new Set(valuesOf(row, field))) counts.set(name, (counts.get(name) ?? 0) + 1);
  }
  d3.select("#value").property("hidden", !field).selectAll("option").data(["", ...[...counts.keys()].sort(byText)])
    .join("option").attr("value", String).text((name) => (name ? `${name.slice(0, 80)} (${counts.get(name)})` : "any value"));
  $("value").value = value;
}

// `sort` is a column's name, after a "-" if it is in descending order.
function comparer(sort) {
  const column = sort.replace(/^-/, "");
  if (!Object.hasOwn(COLUMNS, column)) return (a, b) => isFlagged(b) - isFlagged(a) || (b.risk ?? -2) - (a.risk ?? -2);
  const direction = sort === column ? 1 : -1;
  const blank = column === "cause" ? "" : -2;
  const order = (a, b) => (typeof a === "number" ? a - b : byText(a, b));
  return (a, b) => direction * order(a[column] ?? blank, b[column] ?? blank);
}

const pickOf = (button) => ({ tag: button.dataset.tag ?? "", group: button.dataset.group ?? "" });

function drawPicked({ tag, group }) {
  const button = picks.find((pick) => pickOf(pick).tag === tag && pickOf(pick).group === group);
  const label = [group, tag && (button?.textContent ?? tag)].filter(Boolean).join(": ");
  d3.select("#picked").property("hidden", !label).text(`${label} ✕`);
}

// Lists the answers of a view. It gives false if a later view has taken its place meanwhile.
async function show(view) {
  state.view = view;
  const { tag, group, search, verdict, field, value, sort } = view;
  for (const name of ["search", "verdict", "field"]) if ($(name).value !== view[name]) $(name).value = view[name];
  if (search || field) await loadIndex();
  if (state.view !== view) return false;
  drawValues(view);
  drawPicked(view);
  const terms = search.toLowerCase().split(/\s+/).filter(Boolean);
  state.listed = rows
    .filter((row) => (!tag || row.tags?.includes(tag)) && (!group || row.group === group))
    .filter((row) => !verdict || row.verdict.includes(verdict) || (verdict === "flagged" && isFlagged(row)))
    .filter((row) => !field || !value || valuesOf(row, field).includes(value))
    .filter((row) => terms.every((term) => row.text.includes(term)))
    .sort(comparer(sort));
  state.shown = PAGE;
  $("list").scrollTop = 0;
  drawRows();
  return true;
}

// Changes a filter or the order. An answer that is no longer listed gives way to the first that is.
async function change(part) {
  if (!(await show({ ...state.view, ...part }))) return;
  const losesChoice = state.chosen && !state.listed.includes(state.chosen);
  if (losesChoice) state.chosen = undefined;
  remember(losesChoice ? "pushState" : "replaceState"); // so that Back returns to what was chosen
  if (!state.listed.includes(state.opened)) await openFirst();
}

const focusList = () => document.querySelector('#list tr[tabindex="0"]')?.focus({ preventScroll: true });

async function choose(row, how = "pushState") {
  if (row !== state.chosen) {
    state.chosen = row;
    remember(how);
  }
  const card = await open(row);
  reveal(card);
  return card;
}

// Lists the answers behind one of the overview's buttons, whatever was searched for or sorted by.
async function pick(button) {
  await show({ ...START, ...pickOf(button) });
  state.chosen = undefined;
  remember("pushState");
  await openFirst();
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
  const { listed, shown, opened, view: { sort } } = state;
  const drawn = listed.slice(0, shown);
  const stop = drawn.includes(opened) ? opened : drawn[0];
  d3.select("#list tbody").selectAll("tr").data(drawn, (row) => row.place)
    .join((fresh) => fresh.append("tr").each(fillRow).on("click", (_, row) => choose(row)).on("keydown", onKey))
    .attr("aria-current", (row) => row === opened).attr("tabindex", (row) => (row === stop ? 0 : -1));
  d3.select("#list").selectAll("th").attr("aria-sort", (name) => (sort === name ? "ascending" : sort === `-${name}` ? "descending" : null));
  d3.select("#count").text(`${counted(listed)} of ${counted(rows)}${sort ? "" : ", flagged first"}`);
  d3.select("#more").property("hidden", shown >= listed.length);
}

// Shows what the address names. Where that is no answer, a page that has just loaded opens its first, and Back opens none.
async function followAddress({ loading }) {
  const { view, named, name, row } = readAddress(rows, location.hash);
  state.chosen = row;
  if (!(await show(view))) return;
  if (row) return reveal(await open(row));
  if (!named) return loading ? openFirst() : say("Choose an answer from the list.");
  say(`This report has no answer at #${name}. Choose one from the list.`);
  reveal($("cards"));
}

d3.select("#list thead tr").selectAll("th").data(Object.keys(COLUMNS)).join("th")
  .append("button").attr("class", "rcx-label").text((name) => COLUMNS[name])
  .on("click", (_, column) => change({ sort: state.view.sort === column ? `-${column}` : column }));
const verdicts = new Set(rows.some(isFlagged) ? ["flagged"] : []);
for (const row of rows) row.verdict.forEach((verdict) => verdicts.add(verdict));
d3.select("#verdict").selectAll("option.given").data([...verdicts].sort()).join("option").text(String);
for (const name of ["search", "verdict", "value"]) $(name).addEventListener("input", () => change({ [name]: $(name).value }));
$("field").addEventListener("input", () => change({ field: $("field").value, value: "" }));
$("more").addEventListener("click", () => ((state.shown += PAGE), drawRows()));
$("picked").addEventListener("click", () => change({ tag: "", group: "" }).then(focusList));
$("skip").addEventListener("click", () => ($("panes").scrollIntoView(), focusList()));
for (const button of picks) button.addEventListener("click", () => pick(button));
addEventListener("popstate", () => followAddress({ loading: false }));
history.scrollRestoration = "manual";
document.body.classList.add("live");
d3.select("#ranks").property("hidden", scored.every((row) => row.calibrated)).text(calibrated
  ? "A dash is a risk outside the validated range. Its card gives the reason."
  : "A risk such as #3 is an uncalibrated rank in this log; #1 is the riskiest.");
followAddress({ loading: true });
