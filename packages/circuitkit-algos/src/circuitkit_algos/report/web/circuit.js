const PORTS = { q: "query", k: "key", v: "value" };

// The spellings of a name that the command line takes too: 9.6, L9H6, m3.
const simplified = (name) =>
  name.toLowerCase().replaceAll(" ", "").replace(/^[al]?(\d+)(?:\.h?|h)(\d+)/, "a$1.$2").replace(/^m(?:lp)?(\d+)/, "mlp$1");

// One circuit's part of the page.
class Explorer {
  constructor(article, view, others) {
    const find = (selector) => article.querySelector(selector);
    Object.assign(this, { view, others, mode: find(".mode"), size: find(".size"), shown: find(".shown"), search: find(".search"), chosen: null });
    this.components = new Map(view.components.map((component) => [component.name, component]));
    this.inspector = new Inspector(find(".inspector"), view, this);
    this.picture = new Picture(find(".picture"), find(".zoom"), this);
    this.size.max = view.byNode.length - 1;
    this.size.setAttribute("value", view.firstSize);
    this.mode.addEventListener("change", () => this.draw());
    this.size.addEventListener("input", () => this.draw());
    this.offerNames(find("datalist"));
    this.drawHeatmap(find(".heatmap"));
    if (view.curve) drawCurve(find(".curve"), view);
    if (find(".lens")) drawLens(find(".lens"), view.explanation.logit_lens);
    find(".components")?.append(bars(view.components.map(({ name, score }) => [this.chip(name), score])));
    article.querySelectorAll(".table").forEach((container, index) => drawTable(container, view.tables[index]));
    this.draw();
    this.inspector.overview();
  }

  offerNames(list) {
    const { nodes, explanation, edges } = this.view;
    const names = new Set([...Object.keys(nodes), ...edges.map(([, target]) => target), ...this.components.keys(), ...Object.keys(explanation?.nodes ?? {})]);
    const bySpelling = new Map([...names].map((name) => [simplified(name), name]));
    list.append(...[...names].slice(0, 2000).map((value) => html("option", { value })));
    const look = () => {
      const name = bySpelling.get(simplified(this.search.value));
      if (name || !this.search.value) this.choose(name ?? null);
      return name;
    };
    this.search.addEventListener("input", look);
    this.search.addEventListener("change", () => look() || !this.search.value ||
      this.inspector.put(html("p", {}, `Nothing here is named “${this.search.value}”.`)));
  }

  drawHeatmap(container) {
    const { nodes, limit } = this.view, grid = [], columns = new Set();
    for (const [name, { layer }] of Object.entries(nodes).slice(1)) {
      const column = name.startsWith("MLP") ? "MLP" : name.replace(/^A\d+\.|(?<=E)\d+\./, "");
      (grid[layer] ??= {})[column] = name;
      columns.add(column);
    }
    const order = (column) => (column === "MLP" ? 2e6 : column.startsWith("E") ? 1e6 + Number(column.slice(1)) : Number(column));
    const header = [...columns].sort((a, b) => order(a) - order(b)), layers = [...grid.keys()].reverse();
    drawCells(container, layers.map(String), header, (r, c) => {
      const name = grid[layers[r]]?.[header[c]];
      return name ? {
        class: nodes[name].kept ? "kept" : undefined, "data-name": name, style: tinted(nodes[name].score ?? 0, limit),
        ...tipped(this.describeBox(name)), onclick: () => this.choose(name, true),
      } : null;
    });
  }

  draw() {
    const isByRole = this.mode.value === "role", diagram = isByRole ? this.view.byRole : this.view.byNode[this.size.value];
    this.size.hidden = isByRole || this.view.byNode.length === 1;
    this.shown.textContent = diagram.title;
    this.size.setAttribute("aria-valuetext", diagram.title);
    this.picture.show(diagram);
    for (const [name, { element }] of this.picture.boxes) {
      element.classList.toggle("alone", this.others.some((other) => other.nodes[name] && !other.nodes[name].kept));
    }
    this.isolate();
  }

  isolate() {
    this.picture.isolate(this.chosen ? [this.components.get(this.chosen)?.node ?? this.chosen] : []);
  }

  // Shows one node, or with null the overview. A node that is not drawn brings up a larger picture.
  select(name) {
    this.chosen = name;
    const size = this.view.byNode.findIndex(({ boxes }) => boxes.some(({ id }) => id === name));
    if (size >= 0 && !this.picture.boxes.has(name)) {
      this.mode.value = "node";
      this.size.value = Math.max(size, this.size.value);
      this.draw();
    }
    this.isolate();
    if (name) this.inspector.show(name);
    else this.inspector.overview();
  }

  choose(name, scrolls = false) {
    showTip(null);
    for (const explorer of explorers) explorer.select(name);
    if (scrolls) this.inspector.element.scrollIntoView({ block: "nearest" });
  }

  roleOf(name) {
    return this.view.groups.find(({ members }) => members.includes(name))?.role;
  }

  chip(name) {
    const colour = this.view.colours[this.roleOf(name)];
    return html("button", { type: "button", class: "chip", style: colour && `--colour: ${colour}`, onclick: () => this.choose(name, true) }, name);
  }

  standing(name) {
    const node = this.view.nodes[name], component = this.components.get(name);
    if (!node) return component ? `Score ${signed(component.score)}; in the circuit` : "";
    const kept = node.parts > 1 ? `${Math.round(node.kept)} of its ${node.parts.toLocaleString("en")} ${this.view.noun} are in` : node.kept ? "in" : "not in";
    return `${node.score === null ? "No score" : `Score ${signed(node.score)}`}; ${kept} the circuit`;
  }

  // How the picture looks.

  describeBox(name) {
    const role = this.roleOf(name);
    return `${name}${role ? ` (${spelled(role)})` : ""}\n${this.standing(name)}`.trim();
  }

  describeArrow({ source, target, port, score, count }) {
    const amount = this.view.hasScores ? `\n${count > 1 ? `${count} edges, in all` : "Score"} ${signed(score)}` : "";
    return `${source} → ${target}${port ? ` (${PORTS[port]})` : ""}${amount}`;
  }

  styleOf({ id, role }) {
    if (role) return `--colour: ${this.view.colours[role]}`;
    const score = (this.components.get(id) ?? this.view.nodes[id])?.score;
    return score && !this.view.groups.length ? tinted(score, this.view.limit) : "--colour: var(--faint); --tint: 12%";
  }
}

const explorers = [...document.querySelectorAll("article")].map((article, index) =>
  new Explorer(article, data[index], data.filter((_, other) => other !== index)));
addEventListener("keydown", (event) => event.key === "Escape" && explorers[0].choose(null));
// After Back, a browser may restore the controls once the scripts have run.
addEventListener("pageshow", (event) => event.persisted && explorers.forEach((explorer) => explorer.draw()));
