// The circuit widget. Python draws it, with every text escaped, and this sends it the reader's requests.

// Calls `choose` with the numbers of the first and last words that were clicked or dragged over.
function watchWords(answer, choose) {
  const words = [...answer.querySelectorAll("[data-token]")];
  const numberOf = (word) => Number(word.dataset.token);
  const wordAt = (event) => event.target.closest("[data-token]");
  const explained = words.find((word) => word.querySelector("mark")) ?? words[0];
  let dragged; // the words at which a drag began, and has arrived

  const range = (ends) => ends.map(numberOf).sort((a, b) => a - b);
  function drag(ends) {
    dragged = ends;
    const [first, last] = ends ? range(ends) : [];
    for (const word of words) word.classList.toggle("rcx-chosen", numberOf(word) >= first && numberOf(word) <= last);
  }
  function drop() {
    if (dragged) choose(...range(dragged));
    drag(undefined);
  }

  answer.addEventListener("pointerdown", (event) => {
    const word = wordAt(event);
    if (!word || event.button) return;
    word.releasePointerCapture(event.pointerId); // or a finger would stay on its first word
    drag([event.shiftKey ? explained : word, word]);
    addEventListener("pointerup", drop, { once: true });
  });
  answer.addEventListener("pointerover", (event) => {
    if (dragged && wordAt(event)) drag([dragged[0], wordAt(event)]);
  });
  answer.addEventListener("pointercancel", () => drag(undefined));

  // The answer is one stop for Tab, and the arrows move between its words.
  words.forEach((word, i) => {
    word.setAttribute("role", "button");
    word.tabIndex = word === explained ? 0 : -1;
    word.addEventListener("keydown", (event) => {
      words[i + { ArrowRight: 1, ArrowLeft: -1 }[event.key]]?.focus();
      if (event.key === "Enter") choose(...range([event.shiftKey ? explained : word, word]));
    });
  });
}

function render({ model, el }) {
  const find = (selector) => el.querySelector(selector);
  const button = (action) => find(`[data-action=${action}]`);
  let selected = [];
  let waiting = false;
  // The notebook must not take our keys as its shortcuts, nor set the text between two prices as mathematics.
  el.dataset.lmSuppressShortcuts = "true";
  el.classList.add("rcx", "rcx-widget", "tex2jax_ignore", "mathjax_ignore");

  function showTools() {
    const count = selected.length;
    find(".rcx-selection").textContent = count ? `${count} selected. Click a box again to let it go.` : "Click boxes to open and select them.";
    button("cut").textContent = count ? "Cut" : "Cut the whole circuit";
    button("scale").disabled = count < 1;
    button("group").disabled = count < 2;
    el.setAttribute("aria-busy", waiting);
  }

  function say(message, isProblem) {
    const status = find(".rcx-status");
    status.textContent = message;
    status.classList.toggle("rcx-warning", isProblem);
    if (message && isProblem) status.scrollIntoView({ block: "nearest" });
    showTools();
  }

  function request(message) {
    if (waiting) return;
    waiting = true;
    say("Waiting for the kernel…", false);
    model.send(message);
  }

  function onReply({ problem }) {
    waiting = false;
    say(problem, Boolean(problem));
  }

  const showOutcome = () => (find(".rcx-outcome").innerHTML = model.get("_outcome"));

  function draw() {
    const hadFocus = el.contains(document.activeElement);
    el.innerHTML = model.get("_drawing");
    selected = [];
    enlivenCircuit(find(".rcx-alone"), { many: true, onSelect: (ids) => ((selected = ids), showTools()) });
    watchWords(find(".rcx-words"), (first, last) => request({ action: "choose", first, last }));
    for (const pressed of el.querySelectorAll("[data-action]")) {
      pressed.addEventListener("click", () => request({
        action: pressed.dataset.action,
        nodes: selected,
        factor: find("[name=factor]").valueAsNumber,
        name: find("[name=name]").value,
      }));
    }
    showTools();
    showOutcome();
    if (hadFocus) find('.rcx-words [tabindex="0"]')?.focus({ preventScroll: true });
  }

  model.on("change:_drawing", draw);
  model.on("change:_outcome", showOutcome);
  model.on("msg:custom", onReply);
  draw();
}

export default { render };
