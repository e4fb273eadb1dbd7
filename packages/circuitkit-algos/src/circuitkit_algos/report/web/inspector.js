const spelled = (role) => role.replaceAll("_", " ");

// The panel beside the picture. `explorer` gives it chips that choose a node.
class Inspector {
  constructor(element, view, explorer) {
    Object.assign(this, { element, view, explorer });
  }

  put(...parts) {
    this.element.replaceChildren(...parts.flat().filter(Boolean));
    this.element.scrollTop = 0;
  }

  overview() {
    const { groups, explanation, nodes } = this.view, chip = (name) => this.explorer.chip(name);
    const hint = html("p", { class: "caption" }, "Click or search for a node to see what it does.");
    if (!groups.length) {
      const kept = Object.entries(nodes).filter(([, node]) => node.kept).map(([name, node]) => [chip(name), node.score ?? 0]);
      const how = !explanation && html("p", { class: "caption" }, "Run ", html("code", {}, "circuitkit explain"), " to add roles and attention.");
      const listed = this.view.hasScores ? foldedBars(strongest(kept)) : html("div", {}, kept.map(([label]) => label));
      return this.put(html("h2", {}, "Its nodes"), hint, listed, how);
    }
    const byRoleFirst = [...groups.filter(({ role }) => role), ...groups.filter(({ role }) => !role)];
    this.put(html("h2", {}, "What its nodes do"), hint, ...byRoleFirst.map(({ label, members, role }) =>
      titled(label[0].toUpperCase() + label.slice(1), role && html("p", {}, `${explanation.roles[role]}.`), html("div", {}, members.map(chip)))));
  }

  attentionOnExamples(looks) {
    return looks.map((look, row) => look && html("div", { class: "example attention" },
      this.view.explanation.examples[row].clean.slice(0, look.from + 1).map((text, i) => token(text, {
        class: i === look.from ? "token scored" : "token", style: `--weight: ${90 * Math.sqrt(look.weights[i])}%`,
        ...tipped(`${JSON.stringify(text)}: ${percent(look.weights[i])}`),
      }))));
  }

  explained(entry) {
    const { roles, evidence, attention, promotes, suppresses, rows, positions } = entry;
    const roleLine = (role) => html("p", {}, html("b", { style: `color: ${this.view.colours[role]}` }, `${spelled(role)}: `), `it ${evidence[role].text}.`);
    const largest = Math.max(...Object.values(positions).map(Math.abs));
    const places = Object.entries(positions).filter(([, score]) => Math.abs(score) >= 0.01 * largest);
    return [
      attention && titled(`What it attends to from ${entry.acts_at === "end" ? "the scored token" : entry.acts_at}`,
        ...this.attentionOnExamples(entry.attention_on_examples),
        bars(strongest(Object.entries(attention)).filter(([, weight]) => weight >= 0.02), percent)),
      rows && titled("The rows that excite it most", ...rows.map((row) =>
        html("p", {}, token(row.token), ` ${signed(row.activation)} `, html("span", { class: "caption" }, row.prompt)))),
      places.length > 0 && titled("Where in the prompt it acts", bars(places)),
      entry.direct_effect !== null && titled("What it writes to the output",
        html("p", {}, `Direct effect on the answer's lead: ${signed(entry.direct_effect)}`),
        html("p", {}, "Promotes ", promotes.map((text) => token(text))),
        html("p", {}, "Suppresses ", suppresses.map((text) => token(text)))),
      roles.length > 0 && titled("Tests that it passes", ...roles.map(roleLine)),
    ];
  }

  edges(name) {
    const row = (other, port, score) => [html("span", {}, this.explorer.chip(other), port && ` ${port}`), score];
    const shared = name.replace(/^([AE]\d+)\..*/, "$1.*");
    const inputs = this.view.edges.filter(([, target]) => target === name || target === shared);
    const outputs = this.view.edges.filter(([source]) => source === name);
    const listed = (title, kind, rows) => rows.length > 0 && titled(`${title} (${rows.length})`, html("div", { class: kind }, foldedBars(rows)));
    return [
      listed("Reads from", "inputs", inputs.map(([source, , port, score]) => row(source, port, score))),
      listed("Is read by", "outputs", outputs.map(([, target, port, score]) => row(target, port, score))),
    ];
  }

  show(name) {
    const entry = this.view.explanation?.nodes[name];
    const inside = this.view.components.filter((component) => component.node === name && component.name !== name);
    const [attention, ...rest] = entry ? this.explained(entry) : [];
    const back = html("button", { type: "button", onclick: () => this.explorer.choose(null) }, "Show all");
    this.put(
      html("h2", {}, name, back),
      entry && html("p", { class: "sentence" }, entry.sentence),
      html("p", { class: "caption" }, this.explorer.standing(name)),
      attention,
      ...this.edges(name),
      inside.length > 0 && titled(`Its strongest ${this.view.noun}`, foldedBars(inside.map(({ name, score }) => [this.explorer.chip(name), score]))),
      ...rest,
    );
  }
}
