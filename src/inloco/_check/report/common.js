"use strict";

const find = (selector) => document.querySelector(selector);

// Children that are strings become text, never markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Characters that are invisible, or that reorder their neighbours, are spelled as Python does.
function printable(text) {
  return text.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0);
    const [letter, width] = code < 0x100 ? ["x", 2] : code < 0x10000 ? ["u", 4] : ["U", 8];
    return JSON.stringify(character).match(/\\[nrt]/)?.[0] ?? `\\${letter}${code.toString(16).padStart(width, "0")}`;
  });
}

const FIGURES = ["error", "own_error", "headroom", "largest_difference", "before", "after"];
const data = JSON.parse(find("#data").textContent, (key, value) => {
  if (typeof value !== "string") return value;
  return FIGURES.includes(key) ? Number(value.replace("inf", "Infinity")) : printable(value);
});

// The largest number, the least normal one and the least subnormal one.
const LIMITS = {
  float16: [65504, 2 ** -14, 2 ** -24],
  bfloat16: [(2 - 2 ** -7) * 2 ** 127, 2 ** -126, 2 ** -133],
  float32: [(2 - 2 ** -23) * 2 ** 127, 2 ** -126, 2 ** -149],
  float64: [Number.MAX_VALUE, 2 ** -1022, Number.MIN_VALUE],
};

const records = ["inputs", "constants", "nodes"].flatMap((group) => data[group].map((each) => ({ ...each, group })));
records.forEach((record, index) => {
  record.number = index + 1;
  record.title = (record.scope ? `${record.scope}: ` : "") + record.name;
  record.state = data.verdicts[index];
  record.verdict = record.state.split(":")[0];
  record.peak = Math.max(Math.abs(record.statistics?.minimum ?? 0), Math.abs(record.statistics?.maximum ?? 0));
});

// What the plot and the table both show. Each redraws itself when it changes.
const view = { chosen: null, hovered: null, matching: new Set(records), listeners: [] };

function update(changes) {
  Object.assign(view, changes);
  for (const listener of view.listeners) listener(changes);
}

function figure(value) {
  if (value === null || value === undefined) return "";
  if (!Number.isFinite(value)) return value < 0 ? "-inf" : "inf";
  const size = Math.abs(value);
  if (size >= 1e6 || (size > 0 && size < 1e-3)) return value.toExponential(1).replace("e+", "e");
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

const count = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

function range(statistics) {
  if (!statistics) return "not reached";
  const ends = new Set([statistics.minimum, statistics.maximum].map(figure));
  const parts = statistics.minimum === null ? [] : [[...ends].join(" to ")];
  if (statistics.nan) parts.push(`${count(statistics.nan)} NaN`);
  if (statistics.inf) parts.push(`${count(statistics.inf)} Inf`);
  return parts.join(", ") || "empty";
}

function heading(record) {
  const tensor = record.tensor === record.name ? "" : ` \u2192 ${record.tensor}`;
  const state = make("span", { className: record.verdict }, record.state);
  const operator = make("span", { className: "quiet" }, ` ${record.operator}${tensor} `);
  return make("div", {}, make("b", {}, record.title), operator, state);
}
