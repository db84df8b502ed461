"use strict";
// DOM and formatting helpers. Strings become text nodes, never markup.

const getElement = (id) => document.getElementById(id);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes,
    children);

function fillTable(id, rows) {
  const cells =
    rows.flatMap(([name, text]) => [createHtml("dt", {}, name), createHtml("dd", {}, text)]);
  getElement(id).replaceChildren(...cells);
}

const formatNumber = (value) => String(Number(value.toPrecision(3)));
const formatPercent = (fraction, decimals = 1) => `${(100 * fraction).toFixed(decimals)}%`;
const formatSeconds = (time_s) => `${time_s.toFixed(1)} s`;
const formatMeters = (length_m) => `${formatNumber(length_m)} m`;
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function findNearestIndex(times, time) {
  const distances = times.map((other) => Math.abs(other - time));
  return distances.indexOf(Math.min(...distances));
}

// The smallest of 1, 2 or 5 times a power of ten that is at least `minimum`.
function roundUpStep(minimum) {
  const power = 10 ** Math.floor(Math.log10(minimum));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= minimum * 0.999);
}

function computeTicks(low, high, step) {
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}
