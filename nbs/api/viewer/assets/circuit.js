// Brings a circuit's drawing to life. Pointing at a box lights its edges and its words, and a click opens it.

// `root` holds one drawing and its texts. With `many`, several boxes can be open at once.
function enlivenCircuit(root, { many = false, onSelect = () => {} } = {}) {
  const all = (selector) => [...root.querySelectorAll(selector)];
  const boxes = all(".rcx-node");
  const selected = new Set();
  root.dataset.lit = "";

  function light(ids) {
    root.classList.toggle("rcx-pointing", ids.length > 0);
    for (const element of all("[data-nodes]")) {
      const nodes = element.dataset.nodes.split(" ");
      element.classList.toggle("rcx-lit", ids.some((id) => nodes.includes(id)));
    }
  }

  function toggle(id) {
    const wasSelected = selected.delete(id);
    if (!many) selected.clear();
    if (!wasSelected) selected.add(id);
    for (const box of boxes) box.setAttribute("aria-pressed", selected.has(box.dataset.node));
    const parts = all(".rcx-parts .rcx-part").filter((part) => selected.has(part.dataset.part));
    root.querySelector(".rcx-opened").replaceChildren(...parts.map((part) => part.cloneNode(true)));
    light([...selected]);
    onSelect([...selected].map(Number));
  }

  for (const box of boxes) {
    const id = box.dataset.node;
    box.tabIndex = 0;
    box.setAttribute("role", "button");
    box.setAttribute("aria-pressed", false);
    box.addEventListener("pointerenter", () => light([id, ...selected]));
    box.addEventListener("pointerleave", () => light([...selected]));
    box.addEventListener("click", () => toggle(id));
    box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      toggle(id);
    });
  }
}

// A notebook's plain outputs. A card and the widget call the function themselves.
for (const output of document.querySelectorAll(".rcx > .rcx-alone:not([data-lit])")) enlivenCircuit(output);
