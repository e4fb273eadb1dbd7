const CHART = { height: 250, left: 42, right: 20, top: 18, bottom: 38, tickRoom: 44 };

function ticks(low, high) {
  const rough = (high - low) / 4 || 1, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough), first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => Number(((first + i) * step).toPrecision(6)));
}

// Each series has a name, a colour, and points with `x`, `y`, `text` and perhaps `low` and `high`.
// It is drawn at its true width, so that its labels keep their size and never collide.
function lineChart(container, { series, xTicks, xTitle, rule }) {
  const points = series.flatMap((each) => each.points);
  const xs = points.map(({ x }) => x), ys = [0, rule, ...points.flatMap(({ y, low, high }) => [low ?? y, high ?? y])];
  const [x0, x1, y0, y1] = [Math.min(...xs), Math.max(...xs), Math.min(...ys), Math.max(...ys)];
  const draw = (width) => {
    const X = (x) => CHART.left + ((x - x0) / (x1 - x0 || 1)) * (width - CHART.left - CHART.right);
    const Y = (y) => CHART.top + ((y1 - y) / (y1 - y0 || 1)) * (CHART.height - CHART.top - CHART.bottom);
    const across = (y, attributes) => svg("line", { x1: X(x0), x2: X(x1), y1: Y(y), y2: Y(y), ...attributes });
    let last = -Infinity;
    const spaced = xTicks.filter(([x]) => X(x) - last >= CHART.tickRoom && (last = X(x)));
    const plot = svg("svg", { class: "chart", width, height: CHART.height },
      ticks(y0, y1).map((y) => [across(y, { class: "rule" }), svg("text", { class: "end", x: CHART.left - 8, y: Y(y) }, String(y))]),
      across(rule, { stroke: "var(--faint)", "stroke-dasharray": "3 3" }),
      spaced.map(([x, label]) => svg("text", { x: X(x), y: CHART.height - 24 }, label)),
      svg("text", { x: (X(x0) + X(x1)) / 2, y: CHART.height - 7 }, xTitle),
      series.map(({ colour, points, radius = 3.5 }) => svg("g", { stroke: colour, fill: colour, class: "series" },
        svg("polyline", { points: points.map(({ x, y }) => `${X(x)},${Y(y)}`).join(" "), fill: "none", "stroke-width": 1.8 }),
        points.map(({ x, y, low, high, text }) => [
          low != null && svg("line", { x1: X(x), x2: X(x), y1: Y(low), y2: Y(high) }),
          svg("circle", { cx: X(x), cy: Y(y), r: radius, tabindex: 0, ...tipped(text) }),
        ]))));
    const legend = series.length > 1 && html("div", { class: "legend caption" },
      series.map(({ name, colour }) => [html("span", {}, html("b", { style: `color: ${colour}` }, "● "), name), " "]));
    container.replaceChildren(...[legend, plot].filter(Boolean));
  };
  let drawnAt = 0;
  const redraw = () => container.clientWidth !== drawnAt && draw((drawnAt = container.clientWidth));
  redraw();
  addEventListener("resize", redraw);
}

function drawCurve(container, { curve, own, noun }) {
  const rankings = [["absolute", "strongest first", "#1b9e77"], ["signed", "most helpful first", "var(--helps)"], ["random", "at random", "var(--faint)"]];
  const described = (name, size, value) => `${size.toLocaleString("en")} ${noun}, ${name}: ${value.toFixed(3)}`;
  const series = rankings.filter(([key]) => curve[key]).map(([key, name, colour]) => {
    const { faithfulness, low, high, kept = curve.sizes } = curve[key];
    const points = faithfulness.map((y, i) => ({ x: Math.log10(curve.fractions[i]), y, low: low[i], high: high[i], text: described(name, kept[i], y) }));
    return { name, colour, points };
  });
  if (own.faithfulness !== null && own.share > 0) {
    const point = { x: Math.log10(own.share), y: own.faithfulness, text: described("this circuit", own.size, own.faithfulness) };
    series.push({ name: "this circuit", colour: "var(--mark)", radius: 7, points: [point] });
  }
  const xTicks = curve.fractions.map((share) => [Math.log10(share), `${Number((100 * share).toPrecision(2))}%`]);
  lineChart(container, { series, xTicks, xTitle: `share of ${noun} kept`, rule: 1 });
}

function drawLens(container, lens) {
  const points = lens.map(({ after, lead, median_rank, top_tokens }, x) => ({
    x, y: lead, text: `After ${after}: lead ${signed(lead)}, median rank ${median_rank}\nMost often on top: ${top_tokens.map((text) => JSON.stringify(text)).join(", ")}`,
  }));
  const xTicks = lens.map(({ after }, x) => [x, after.replace("layer ", "")]);
  lineChart(container, { series: [{ colour: "var(--helps)", points }], xTicks, xTitle: "after layer", rule: 0 });
}

// A table of coloured cells that is one stop for the Tab key. `cellAt` gives a cell's attributes.
function drawCells(container, rows, columns, cellAt) {
  const cells = rows.map((_, r) => columns.map((_, c) => {
    const attributes = cellAt(r, c);
    return attributes && html("button", { type: "button", tabindex: -1, ...attributes, onkeydown: (event) => move(event, r, c) });
  }));
  function move(event, r, c) {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step) return;
    event.preventDefault();
    do [r, c] = [r + step[0], c + step[1]]; while (cells[r]?.[c] === null);
    if (!cells[r]?.[c]) return;
    [event.target.tabIndex, cells[r][c].tabIndex] = [-1, 0];
    cells[r][c].focus();
  }
  cells.flat().find(Boolean)?.setAttribute("tabindex", 0);
  container.append(html("table", { class: "cells" },
    html("thead", {}, html("tr", {}, html("td", {}), columns.map((name) => html("th", { scope: "col" }, name)))),
    html("tbody", {}, rows.map((name, r) => html("tr", {}, html("th", { scope: "row" }, name), cells[r].map((cell) => html("td", {}, cell)))))));
}

function drawTable(container, { rows, columns, values }) {
  const limit = Math.max(...values.flat().map(Math.abs)) || 1;
  drawCells(container, rows, columns, (r, c) => ({
    style: tinted(values[r][c], limit), ...tipped(`${rows[r]}, ${columns[c]}: ${signed(values[r][c])}`),
  }));
}
