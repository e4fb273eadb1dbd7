const MARGIN = 10, REACH = 7, STEPS = 12, SMALLEST_FIT = 0.6, LARGEST_FIT = 1.35;

// Points along an arrow's Bézier pieces, to measure the pointer's distance from.
function flattened({ points, tip }) {
  const line = [points[0]];
  for (let i = 0; i + 3 < points.length; i += 3) {
    for (let step = 1; step <= STEPS; step++) {
      const t = step / STEPS, weights = [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t ** 3];
      line.push([0, 1].map((axis) => weights.reduce((sum, weight, k) => sum + weight * points[i + k][axis], 0)));
    }
  }
  return [...line, tip];
}

function distanceTo(line, x, y) {
  let least = Infinity;
  for (let i = 1; i < line.length; i++) {
    const [ax, ay] = line[i - 1], dx = line[i][0] - ax, dy = line[i][1] - ay;
    const along = Math.max(0, Math.min(1, ((x - ax) * dx + (y - ay) * dy) / (dx * dx + dy * dy || 1)));
    least = Math.min(least, (ax + along * dx - x) ** 2 + (ay + along * dy - y) ** 2);
  }
  return Math.sqrt(least);
}

function arrowElement({ points, tip, score, port }, largest) {
  const width = 0.6 + 4.4 * Math.sqrt(Math.abs(score) / largest), [x, y] = points.at(-1);
  const length = Math.hypot(tip[0] - x, tip[1] - y) || 1, half = (2 + 0.6 * width) / length;
  const across = [(y - tip[1]) * half, (tip[0] - x) * half];
  return svg("g", { class: `arrow ${signOf(score)} ${port ?? ""}` },
    svg("path", { d: `M${points[0]}C${points.slice(1).join(" ")}`, "stroke-width": width }),
    svg("polygon", { points: `${tip} ${x + across[0]},${y + across[1]} ${x - across[0]},${y - across[1]}` }));
}

// Draws a diagram whose boxes and arrows have their places already. `looks` has `describeBox`,
// `describeArrow`, `styleOf` and `choose`, which is given a box's id, or null.
class Picture {
  constructor(frame, controls, looks) {
    Object.assign(this, { frame, looks });
    const button = (label, name, onclick) => html("button", { type: "button", "aria-label": name, onclick }, label);
    controls.append(
      button("−", "Zoom out", () => this.zoom(this.scale / 1.3)),
      button("+", "Zoom in", () => this.zoom(this.scale * 1.3)),
      button("Fit", "Show the whole picture", () => this.zoom(this.fitting)),
    );
  }

  get fitting() {
    const { width, height } = this.diagram;
    const room = [(this.frame.offsetWidth - 4) / (width + 2 * MARGIN), (this.frame.offsetHeight - 4) / (height + 2 * MARGIN)];
    return Math.min(LARGEST_FIT, ...room);
  }

  zoom(scale) {
    const frame = this.frame, { width, height } = this.diagram;
    const middle = [(frame.scrollLeft + frame.clientWidth / 2) / frame.scrollWidth, (frame.scrollTop + frame.clientHeight / 2) / frame.scrollHeight];
    this.scale = Math.max(0.05, Math.min(4, scale));
    this.root.setAttribute("width", this.scale * (width + 2 * MARGIN));
    this.root.setAttribute("height", this.scale * (height + 2 * MARGIN));
    frame.scrollTo(middle[0] * frame.scrollWidth - frame.clientWidth / 2, middle[1] * frame.scrollHeight - frame.clientHeight / 2);
  }

  boxElement(box, group) {
    const { x, y, width, height, label, members = [] } = box, id = box.id ?? label;
    const outline = svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 5 });
    const style = this.looks.styleOf(box);
    if (members.length) {
      const title = svg("text", { x, y: y - height / 2 + 11 }, label);
      return svg("g", { class: "group", style }, outline, title, members.map((member) => this.boxElement(member, id)));
    }
    const choose = (event) => {
      event.stopPropagation();
      event.preventDefault();
      this.looks.choose(id);
    };
    const element = svg("g", {
      class: "box", style, tabindex: 0, role: "button", "data-name": id, ...tipped(this.looks.describeBox(id)),
      onclick: choose, onkeydown: (event) => ["Enter", " "].includes(event.key) && choose(event),
    }, outline, svg("text", { x, y }, label));
    this.boxes.set(id, { element, end: group ?? id });
    return element;
  }

  show(diagram) {
    const { width, height, arrows, boxes, title, notes = [] } = (this.diagram = diagram);
    const largest = Math.max(...arrows.map((arrow) => Math.abs(arrow.score))) || 1;
    this.boxes = new Map();
    this.arrows = arrows.map((arrow) => ({ arrow, line: flattened(arrow), element: arrowElement(arrow, largest) }));
    this.root = svg("svg", {
      viewBox: `${-MARGIN} ${-MARGIN} ${width + 2 * MARGIN} ${height + 2 * MARGIN}`, role: "group", "aria-label": title,
      onpointermove: (event) => this.point(event), onpointerleave: () => this.hover(null),
      // A finger cannot hover, so a tap on an arrow names it.
      onclick: (event) => this.point(event) || this.looks.choose(null),
    },
    notes.map(({ x, y, text, angle = 0 }) => svg("text", { transform: `translate(${x} ${y}) rotate(${angle})`, style: angle ? "text-anchor: end" : "" }, text)),
    this.arrows.map(({ element }) => element).reverse(), boxes.map((box) => this.boxElement(box)));
    this.frame.replaceChildren(this.root);
    this.zoom(Math.max(SMALLEST_FIT, this.fitting));
    this.frame.scrollTo((this.frame.scrollWidth - this.frame.clientWidth) / 2, 0);
  }

  // The nearest arrow is the one that is named, however many pass by.
  point(event) {
    if (event.target.closest(".box")) return this.hover(null, true);
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.root.getScreenCTM().inverse());
    let nearest = null, least = REACH / this.scale;
    for (const each of this.arrows) {
      const distance = each.isFaded ? Infinity : distanceTo(each.line, x, y);
      if (distance < least) [nearest, least] = [each, distance];
    }
    this.hover(nearest);
    if (nearest) showTip(this.looks.describeArrow(nearest.arrow), event.clientX, event.clientY);
    return nearest;
  }

  hover(nearest, keepsTip = false) {
    this.hovered?.element.classList.remove("hovered");
    (this.hovered = nearest)?.element.classList.add("hovered");
    if (!nearest && !keepsTip) showTip(null);
  }

  // Fades all but these boxes, their arrows, and what those join. With none drawn, nothing fades.
  isolate(ids) {
    const chosen = ids.map((id) => this.boxes.get(id)).filter(Boolean);
    const ends = new Set(chosen.map(({ end }) => end)), joined = new Set(ends);
    for (const each of this.arrows) {
      const { source, target } = each.arrow;
      each.isFaded = ends.size > 0 && !ends.has(source) && !ends.has(target);
      each.element.classList.toggle("faded", each.isFaded);
      if (!each.isFaded) joined.add(source).add(target);
    }
    for (const [id, { element, end }] of this.boxes) {
      element.classList.toggle("faded", ends.size > 0 && !joined.has(end));
      element.classList.toggle("chosen", ids.includes(id));
    }
    if (chosen.length) this.reveal(chosen[0].element);
  }

  reveal(element) {
    const box = element.getBoundingClientRect(), frame = this.frame.getBoundingClientRect();
    if (box.left < frame.left || box.right > frame.right || box.top < frame.top || box.bottom > frame.bottom) {
      this.frame.scrollBy(box.left - frame.left - frame.width / 2, box.top - frame.top - frame.height / 2);
    }
  }
}
