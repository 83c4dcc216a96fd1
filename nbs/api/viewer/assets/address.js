// A report's address: the chosen answer's id, then the list's filters, as in #q17?search=refund.

// What the list shows before any choice. With no `sort`, flagged answers come first, riskiest first.
const START = { tag: "", group: "", search: "", verdict: "", field: "", value: "", sort: "" };

// Ids may repeat, so each answer is told apart from the earlier ones with its id.
const sharingId = (rows, id) => rows.filter((row) => row.id === id);

function writeAddress(rows, view, row) {
  const filters = new URLSearchParams(Object.entries(view).filter(([, value]) => value));
  const copy = row ? sharingId(rows, row.id).indexOf(row) + 1 : 0;
  if (copy > 1 || row?.id === "") filters.set("copy", copy);
  const query = String(filters);
  return `#${row ? encodeURIComponent(row.id) : ""}${query && "?"}${query}`;
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // a "%" that was typed by hand
  }
}

// Gives the view, whether an answer is named, and its row if there is one. #answer-3 names one by its place.
function readAddress(rows, hash) {
  const whole = hash.slice(1);
  const isOnlyAnId = sharingId(rows, decoded(whole)).length > 0;
  const [, name, query] = isOnlyAnId ? [, whole, ""] : /^([^?]*)\??(.*)$/.exec(whole);
  const filters = new URLSearchParams(query);
  const view = Object.fromEntries(Object.keys(START).map((key) => [key, filters.get(key) ?? ""]));
  const named = name !== "" || filters.has("copy");
  const byId = sharingId(rows, decoded(name))[(filters.get("copy") ?? 1) - 1];
  const byPlace = rows[/^answer-([1-9]\d*)$/.exec(name)?.[1] - 1];
  return { view, named, name: decoded(name), row: named ? byId ?? byPlace : undefined };
}
