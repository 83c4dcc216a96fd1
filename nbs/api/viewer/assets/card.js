// Brings a card to life. Text from a log only ever reaches the page through `.text()`.

const signed = (share) =>
  Math.abs(share) < 0.0005 ? "0.0%" : `${share < 0 ? "−" : "+"}${Math.abs(100 * share).toFixed(1)}%`;
const hue = (share) => (share < 0 ? "rcx-against" : "rcx-for");
const largest = (values, floor) => values.reduce((most, value) => Math.max(most, Math.abs(value)), floor);

// The same five steps as the card has before any choice.
function shade(elements, shares, always) {
  const strongest = largest(shares, 0.05);
  elements.each(function (_, i) {
    const size = Math.abs(shares[i]) / strongest;
    const shaded = size >= 0.04;
    d3.select(this)
      .attr("class", shaded ? `${always ?? ""} ${hue(shares[i])} rcx-${Math.ceil(5 * size)}` : always)
      .attr("title", shaded ? signed(shares[i]) : null);
  });
}

function showShares(card, choice) {
  const most = largest([...choice.passages, ...Object.values(choice.regions)], 1e-9);
  card.selectAll(".rcx-passage, .rcx-region").each(function (_, i) {
    const share = this.dataset.region ? choice.regions[this.dataset.region] : choice.passages[i];
    d3.select(this)
      .classed("rcx-for", share >= 0)
      .classed("rcx-against", share < 0)
      .style("--size", Math.abs(share) / most)
      .select(".rcx-share b")
      .text(signed(share));
  });
  const words = card.selectAll(".rcx-passage mark");
  const shares = new Array(words.size()).fill(0);
  for (const [i, share] of choice.words) shares[i] = share;
  shade(words, shares, null);
  shade(card.selectAll(".rcx-sentence"), choice.sentences, "rcx-sentence");
}

function describe(card, choice) {
  const top = choice.sentences.indexOf(Math.max(0, ...choice.sentences));
  const step = choice.kind === "answer" ? "" : ` For a ${choice.kind}, shares are of what attention carried straight to it.`;
  if (top < 0 || !choice.sentences[top]) return `No sentence of a passage pushed toward this.${step}`;
  const sentence = card.selectAll(".rcx-sentence").nodes()[top];
  const number = card.selectAll(".rcx-passage").nodes().indexOf(sentence.closest(".rcx-passage")) + 1;
  const quoted = `“${sentence.textContent.trim()}”`;
  return `Strongest sentence, ${signed(choice.sentences[top])} in [${number}]: ${quoted}${step}`;
}

// Instructions are long and answers short, so each gets a fixed part of the width.
function positionScale(graph, left, right) {
  const asked = graph.bands.filter((band) => band[2] !== "answer");
  const [start, end] = asked.length ? [asked[0][0], asked.at(-1)[1]] : [0, 1];
  const tail = Math.min(0.4, Math.max(0.18, (graph.length - end) / (graph.length - start)));
  const across = [0, 0.1, 1 - tail, 1].map((part) => left + part * (right - left));
  return d3.scaleLinear([0, start, end, graph.length], across);
}

// The heaviest dots are named, wherever the name would not cover another.
function chooseNames(nodes, x, y, left, right) {
  const named = [];
  for (const node of [...nodes].sort((a, b) => b.weight - a.weight)) {
    const text = node.word.slice(0, 16);
    const half = 3.6 * text.length;
    const at = { text, half, x: Math.min(right - half, Math.max(left + half, x(node))), y: y(node) - 9 };
    const clear = named.every((n) => Math.abs(n.x - at.x) > n.half + half + 3 || Math.abs(n.y - at.y) > 12);
    const fresh = named.every((n) => n.text !== text) && /[\p{L}\p{N}]/u.test(text);
    if (clear && fresh && x(node) > left && x(node) < right && named.length < 8) named.push(at);
  }
  return named;
}

// Draws the graph, and returns a function that picks out the edges into some positions.
function drawGraph(box, graph) {
  // One unit is one pixel, so the labels keep their size on a narrow screen.
  const width = Math.max(260, box.node().clientWidth || 640);
  const [height, left, right, bottom] = [230, 36, width - 6, 204];
  const nodes = graph.nodes.map(([position, layer, word]) => ({ position, layer, word, weight: 0, sum: 0 }));
  const edges = graph.edges.map(([from, to, weight]) => ({ from: nodes[from], to: nodes[to], weight }));
  for (const { from, weight } of edges) [from.weight, from.sum] = [from.weight + Math.abs(weight), from.sum + weight];
  const heaviest = largest(nodes.map((node) => node.weight), 1e-9);
  const across = positionScale(graph, left, right);
  const up = d3.scaleLinear([-1, largest(nodes.map((node) => node.layer), 1)], [bottom - 8, 24]);
  const svg = box.append("svg").attr("viewBox", `0 0 ${width} ${height}`).attr("role", "img");
  svg.attr("aria-label", "The attribution graph by position and layer");
  const plot = svg.append("svg").attr("x", left).attr("width", right - left);
  plot.attr("viewBox", `${left} 0 ${right - left} ${height}`);
  const [bands, lines, dots, names] = [0, 1, 2, 3].map(() => plot.append("g"));
  if (graph.layered) {
    const ticks = up.ticks(5).filter((layer) => layer >= 0 && Number.isInteger(layer));
    svg.append("g").attr("transform", `translate(${left})`).call(d3.axisLeft(up).tickValues(ticks).tickFormat(String));
    svg.append("text").attr("transform", "translate(9 125) rotate(-90)").text("layer");
  }
  box.append("p").attr("class", "rcx-note").text("Position runs across. Ctrl and scroll, or double-click, to zoom.");
  let [stretch, wanted] = [(x) => x, () => true];

  function draw() {
    const edge = (position) => stretch(across(position));
    const [x, y] = [(node) => edge(node.position + 0.5), (node) => up(node.layer)];
    const lit = new Set(edges.filter((e) => wanted(e.to.position)).flatMap((e) => [e, e.from, e.to]));
    const room = (band) => edge(band[1]) - edge(band[0]);
    bands.selectAll("rect").data(graph.bands).join("rect")
      .attr("x", (band) => edge(band[0])).attr("width", room).attr("y", 8).attr("height", bottom - 8);
    bands.selectAll("text").data(graph.bands).join("text")
      .attr("x", (band) => edge(band[0]) + room(band) / 2).attr("y", bottom + 15).attr("text-anchor", "middle")
      .text((band) => (room(band) + 4 > 5.5 * band[2].length ? band[2] : ""));
    lines.selectAll("path").data(edges).join("path")
      .attr("class", (e) => `rcx-edge ${hue(e.weight)}`).classed("rcx-dim", (e) => !lit.has(e))
      .attr("stroke-width", (e) => 0.4 + 2.6 * Math.abs(e.weight))
      .attr("d", ({ from, to }) => {
        const peak = (y(from) + y(to)) / 2 - (graph.layered ? 0.04 : 0.6) * Math.abs(x(to) - x(from));
        return `M${x(from)} ${y(from)}Q${(x(from) + x(to)) / 2} ${Math.max(peak, -150)} ${x(to)} ${y(to)}`;
      });
    const titled = (fresh) =>
      fresh.append("circle").call((dot) =>
        dot.append("title").text((n) => `${n.word}: position ${n.position}${graph.layered ? `, layer ${n.layer}` : ""}`));
    dots.selectAll("circle").data(nodes).join(titled)
      .attr("class", (node) => hue(node.sum)).classed("rcx-dim", (node) => !lit.has(node))
      .attr("cx", x).attr("cy", y).attr("r", (node) => 1.5 + 5 * Math.sqrt(node.weight / heaviest));
    names.selectAll("text").data(chooseNames(nodes.filter((n) => lit.has(n) && n.weight), x, y, left, right)).join("text")
      .attr("class", "rcx-token").attr("text-anchor", "middle")
      .attr("x", (name) => name.x).attr("y", (name) => name.y).text((name) => name.text);
  }

  const frame = [[left, 0], [right, height]];
  const zoom = d3.zoom().touchable(false).scaleExtent([1, 30]).extent(frame).translateExtent(frame);
  zoom.filter((event) => (event.type === "wheel" ? event.ctrlKey || event.metaKey : !event.button));
  svg.call(zoom.on("zoom", ({ transform }) => ((stretch = (x) => transform.applyX(x)), draw())));
  return (test) => ((wanted = test), draw());
}

function enliven(element) {
  element.dataset.live = "";
  enlivenCircuit(element);
  if (!element.querySelector("script")) return;
  const card = d3.select(element);
  const { choices, graph } = JSON.parse(card.select("script").text());
  let light; // set when the graph is first unfolded, since only then is its width known
  const controls = card.select(".rcx-controls").text("");
  const row = controls.append("div").attr("class", "rcx-row").style("flex-wrap", "wrap");
  const [sources, grain] = ["Sources of", "Shade by"].map((label) =>
    row.append("div").attr("class", "rcx-buttons").call((group) => group.append("span").attr("class", "rcx-note").text(label)));
  const summary = controls.append("p").attr("class", "rcx-note rcx-summary").attr("aria-live", "polite");
  const buttons = sources.selectAll("button").data(choices.filter((choice) => choice.kind !== "token")).join("button");
  const byToken = new Map(choices.filter((c) => c.kind === "token").map((choice) => [choice.span[0], choice]));
  const tokens = card.selectAll("[data-token]").datum(function () { return Number(this.dataset.token); });
  let chosen;
  const within = (t) => t >= chosen.span[0] && t <= chosen.span[1];
  const leadsToChosen = (position) => chosen.kind === "answer" || within(position + 1);

  function choose(choice) {
    chosen = choice === chosen ? choices[0] : choice;
    showShares(card, chosen);
    summary.text(describe(card, chosen));
    buttons.attr("aria-pressed", (option) => option === chosen);
    tokens.classed("rcx-chosen", (t) => chosen.kind !== "answer" && within(t));
    light?.(leadsToChosen);
  }

  card.select(".rcx-whole").on("toggle", () => {
    if (graph) light ??= drawGraph(card.select(".rcx-sketch").text(""), graph);
    light?.(leadsToChosen);
  });

  buttons.text((_, i) => (i ? `sentence ${i}` : "the whole answer")).on("click", (_, choice) => choose(choice));
  if (byToken.size) {
    sources.append("span").attr("class", "rcx-note").text("or click a token of the answer");
    // The answer is one stop for Tab, and the arrows move between its tokens.
    const stops = tokens.nodes();
    tokens.attr("role", "button").attr("tabindex", (_, i) => (i ? -1 : 0)).on("click keydown", function (event, t) {
      const next = stops[stops.indexOf(this) + { ArrowRight: 1, ArrowLeft: -1 }[event.key]];
      if (event.type === "click" || event.key === "Enter") choose(byToken.get(t));
      if (!next) return;
      event.preventDefault();
      [this.tabIndex, next.tabIndex] = [-1, 0];
      next.focus();
    });
  }
  const grains = grain.selectAll("button").data(["word", "sentence"]).join("button").text(String);
  const shadeBy = (unit) => {
    card.classed("rcx-by-sentence", unit === "sentence");
    grains.attr("aria-pressed", (option) => option === unit);
  };
  grains.on("click", (_, unit) => shadeBy(unit));
  shadeBy("word");
  choose(choices[0]);
}

// A notebook's cards. A report's are brought to life one at a time, as they are opened.
document.querySelectorAll(".rcx > .rcx-card:not([data-live], .rcx-alone)").forEach(enliven);
