const find = (selector) => document.querySelector(selector);
const [size, search, inspector] = [".size", ".search", ".inspector"].map(find);
const nodes = Object.values(data.nodes);
const limit = Math.max(...nodes.map((node) => Math.abs(node.effect ?? 0))) || 1;
const shownName = (name) => (/^(token|logit)/.test(name) ? JSON.stringify(data.nodes[name].label) : name);
const chip = (name) => html("button", { type: "button", class: "chip", onclick: () => choose(name) }, data.nodes[name] ? shownName(name) : name);
let chosen = null;

function describe(name) {
  const { kind, position, label, influence, activation, effect } = data.nodes[name], at = JSON.stringify(data.tokens[position]);
  if (kind === "logit") return `The logit of ${JSON.stringify(label)}, whose probability is ${percent(influence)}`;
  if (kind === "token") return `The embedding of ${at}, token ${position}`;
  if (kind === "error") return `${name}: what no ${data.noun} of the graph accounts for, at ${at}`;
  return `${name} at ${at}${label ? `, which ${label}` : ""}\nActivation ${signed(activation)}; effect on the first logit ${signed(effect)}`;
}

const picture = new Picture(find(".picture"), find(".zoom"), {
  choose,
  describeBox: describe,
  describeArrow: ({ source, target, score }) => `${shownName(source)} → ${shownName(target)}\nWeight ${signed(score)}`,
  styleOf: ({ id, kind }) => kind === "unit" ? tinted(data.nodes[id].effect, limit)
    : `--colour: var(--faint); --tint: ${kind === "error" ? "0%; stroke-dasharray: 2 2" : "25%"}`,
});

const put = (...parts) => inspector.replaceChildren(...parts.flat().filter(Boolean));
const summary = (name) => `at ${JSON.stringify(data.tokens[data.nodes[name].position])} ${data.nodes[name].label}`;
const listing = (names) => names.map((name) => html("p", {}, chip(name), summary(name)));

function overview() {
  const groups = Object.entries(data.groups).map(([name, members]) =>
    html("p", {}, chip(name), `${members.length} ${data.noun}s, led by one ${summary(members[0])}`));
  const leading = nodes.filter(({ kind }) => kind === "unit").slice(0, 10).map(({ name }) => name);
  put(html("h2", {}, `The most influential ${data.noun}s`), listing(leading), groups.length > 0 && titled("Groups of like nodes", ...groups));
}

function inspect(name) {
  const heading = html("h2", {}, name, html("button", { type: "button", onclick: () => choose(null) }, "Show all"));
  if (data.groups[name]) return put(heading, listing(data.groups[name]));
  const checked = data.checked[name];
  const edges = (title, own, other) => {
    const rows = strongest(data.edges.filter((edge) => edge[own] === name).map((edge) => [chip(edge[other]), edge[2]]));
    return rows.length > 0 && titled(`${title} (${rows.length})`, foldedBars(rows));
  };
  put(heading, html("p", { class: "sentence", style: "white-space: pre-line" }, describe(name)),
    checked && html("p", {}, `Ablating it changes the first logit by ${signed(checked.real)}; the graph predicts ${signed(checked.predicted)}.`),
    edges("Reads from", 1, 0), edges("Is read by", 0, 1));
}

const isolate = () => picture.isolate(chosen ? data.groups[chosen] ?? [chosen] : []);

function choose(name) {
  showTip(null);
  chosen = name;
  isolate();
  if (name) inspect(name);
  else overview();
}

function draw() {
  find(".shown").textContent = data.diagrams[size.value].title;
  picture.show(data.diagrams[size.value]);
  isolate();
}

size.max = data.diagrams.length - 1;
size.setAttribute("value", Math.min(2, data.diagrams.length - 1));
size.addEventListener("input", draw);
search.addEventListener("input", () => {
  const text = search.value.trim().toLowerCase();
  const found = nodes.filter(({ name, label }) => `${name} ${label}`.toLowerCase().includes(text));
  if (!text || found.length === 1) choose(text ? found[0].name : null);
  else put(html("h2", {}, `${found.length} found`), listing(found.slice(0, 50).map(({ name }) => name)));
});
addEventListener("keydown", (event) => event.key === "Escape" && choose(null));
draw();
overview();
