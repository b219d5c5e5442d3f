// The page's data, and what every part uses to build elements and show numbers.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
for (const run of data.runs) {
  for (const episode of run.training.episodes) Object.assign(episode, { run, isHeldOut: false });
  for (const episode of run.held_out.episodes) Object.assign(episode, { run, isHeldOut: true });
}

const byId = (id) => document.getElementById(id);

// Every piece of a run's text reaches the page through here, as a text node.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat()) element.append(child);
  return element;
}

function button(className, text, onClick) {
  const element = make("button", className, text);
  element.type = "button";
  element.addEventListener("click", onClick);
  return element;
}

// Makes Tab go on from this element, which need not be a control.
function moveFocus(element) {
  element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

// Shows the first items, and a button for more, so that a long list costs no more than a short one.
function fillInPages(container, items, pageSize, noun, build) {
  let shown = 0;
  const more = button("more", "", () => moveFocus(showPage()[0]));
  function showPage() {
    const page = items.slice(shown, shown + pageSize);
    const elements = page.map((item, index) => build(item, shown + index));
    more.before(...elements);
    shown += page.length;
    more.textContent = `Show more ${noun} (${count(items.length - shown)} left)`;
    more.hidden = shown === items.length;
    return elements;
  }
  container.replaceChildren(more);
  showPage();
}

// The value that the page shows. A small one keeps two digits, unless it is only a rounding error.
function rounded(value) {
  const size = Math.abs(value);
  if (size < 1e-9) return 0;
  return Number(size < 0.01 ? value.toPrecision(2) : value.toFixed(3));
}

const isNumber = (value) => typeof value === "number";
const figure = (value) => (isNumber(value) ? String(rounded(value)) : "none");
const signed = (value) => (rounded(value) > 0 ? "+" : "") + figure(value);
const count = (value) => value.toLocaleString("en-US");
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const mean = (values) => values.reduce((a, b) => a + b, 0) / values.length;
const distinct = (values) => [...new Set(values)];

// The class that colours a gain or a loss.
function direction(value) {
  if (!isNumber(value) || rounded(value) === 0) return "";
  return value > 0 ? "up" : "down";
}

// Lists of the items that have the same key, in the order of their first items.
function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups.values()];
}

// Up to `limit` of the items, evenly spaced, with the first and the last.
function spaced(items, limit) {
  if (items.length <= limit) return items;
  const stride = (items.length - 1) / (limit - 1);
  return Array.from({ length: limit }, (_, index) => items[Math.round(index * stride)]);
}
