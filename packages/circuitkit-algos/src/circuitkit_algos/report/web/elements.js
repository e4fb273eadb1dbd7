"use strict";
const data = JSON.parse(document.getElementById("data").textContent);

// Children that are strings become text, so nothing in the data is ever read as markup.
function filled(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== undefined) element.setAttribute(key, value);
  }
  element.append(...children.flat(2).filter((child) => child !== null && child !== false));
  return element;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const signed = (value) => (value > 0 ? "+" : "") + Number(value.toPrecision(3));
const percent = (share) => `${Math.round(100 * share)}%`;
const signOf = (value) => (value < 0 ? "opposes" : "helps");
const tinted = (value, limit) =>
  `--colour: var(--${signOf(value)}); --tint: ${75 * Math.min(1, Math.abs(value) / limit) ** 0.6}%`;
const token = (text, attributes = {}) => html("span", { class: "token", ...attributes }, text.replaceAll("\n", "↵"));

const tip = document.getElementById("tip");

function showTip(text, x, y) {
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = `${Math.max(4, Math.min(x + 12, document.documentElement.clientWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${y + tip.offsetHeight + 20 > innerHeight ? y - tip.offsetHeight - 10 : y + 16}px`;
}

// Attributes that show a text under the pointer, on keyboard focus, and to a screen reader.
function tipped(text) {
  const show = (event) => {
    const { left, bottom } = event.currentTarget.getBoundingClientRect();
    showTip(text, left, bottom - 10);
  };
  const hide = () => showTip(null);
  return { "aria-label": text, onpointerenter: show, onfocus: show, onpointerleave: hide, onblur: hide };
}

// Rows of [label, value], as bars on one scale.
function bars(rows, format = signed) {
  const limit = Math.max(...rows.map(([, value]) => Math.abs(value))) || 1;
  return html("div", { class: "bars" }, rows.map(([label, value]) => [
    typeof label === "string" ? html("span", {}, label) : label,
    html("span", { class: `bar ${signOf(value)}`, style: `width: ${(100 * Math.abs(value)) / limit}%` }),
    html("span", {}, format(value)),
  ]));
}

const MOST_BARS = 12;
const titled = (title, ...contents) => [html("h3", {}, title), ...contents];
const strongest = (rows) => [...rows].sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));

// The strongest bars, with the rest a click away.
function foldedBars(rows) {
  const box = html("div", {}, bars(rows.slice(0, MOST_BARS)));
  const unfold = () => box.replaceChildren(bars(rows));
  if (rows.length > MOST_BARS) box.append(html("button", { type: "button", onclick: unfold }, `Show all ${rows.length}`));
  return box;
}

document.getElementById("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
