"use strict";
const { questions, previews } = JSON.parse(document.getElementById("data").textContent);
const [filters, search, count, list, more] = ["filters", "search", "count", "questions", "more"].map(
  (id) => document.getElementById(id),
);
const PAGE = 25;
let matching = [];

// Children that are strings become text, never markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function clock(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

function pictures(preview) {
  if (!preview) return [];
  const { pictures, timestamps, frames_seen } = preview;
  const figures = pictures.map((src, n) => {
    const time = frames_seen ? clock(timestamps[n]) : "";
    const image = make("img", { src, alt: frames_seen ? `The frame at ${time}` : "The image" });
    return make("figure", {}, image, make("figcaption", { className: "quiet" }, time));
  });
  const strip = make("div", { className: frames_seen ? "pictures frames" : "pictures" }, ...figures);
  const note = `${pictures.length} of the ${frames_seen} frames that the model saw`;
  return frames_seen ? [strip, make("p", { className: "quiet" }, note)] : [strip];
}

function line(name, text) {
  return make("p", {}, make("span", { className: "quiet" }, `${name}: `), text);
}

function note([name, text]) {
  if (text.length <= 80 && !text.includes("\n")) return line(name, text);
  return make("details", {}, make("summary", { className: "quiet" }, name), make("pre", {}, text));
}

function article(item) {
  const { result, ...labels } = item.facets;
  const about = [item.id, ...Object.values(labels)].filter(Boolean).join(" · ");
  return make(
    "article",
    {},
    make("p", {}, make("b", { className: `result ${result}` }, result), make("small", {}, about)),
    ...pictures(Object.hasOwn(previews, item.group) && previews[item.group]),
    make("p", {}, make("b", {}, item.question)),
    ...item.options.map((option, n) =>
      make("p", { className: "ABCDEFGH"[n] === item.reference ? "right" : "" }, option),
    ),
    ...(item.reference ? [line("reference", item.reference)] : []),
    line("response", item.response),
    ...(item.letter && item.letter !== item.response.trim() ? [line("read as", item.letter)] : []),
    ...Object.entries(item.notes).map(note),
  );
}

function showMore() {
  const shown = list.children.length;
  list.append(...matching.slice(shown, shown + PAGE).map(article));
  more.hidden = list.children.length >= matching.length;
}

function filter() {
  const words = search.value.toLowerCase();
  const chosen = [...filters.querySelectorAll("select")].filter((select) => select.value);
  matching = questions.filter(
    (item) =>
      chosen.every((select) => item.facets[select.name] === select.value) &&
      [item.id, item.question, ...item.options, item.reference, item.response].some((text) =>
        text.toLowerCase().includes(words),
      ),
  );
  count.textContent = `${matching.length} of ${questions.length} questions`;
  list.replaceChildren();
  showMore();
}

for (const name of Object.keys(questions[0].facets)) {
  const values = new Set(questions.map((item) => item.facets[name]));
  if (values.size > 1) {
    const options = [...values].filter(Boolean).map((value) => new Option(value, value));
    filters.append(make("label", {}, name, make("select", { name }, new Option("all", ""), ...options)));
  }
}
filters.addEventListener("input", filter);
more.addEventListener("click", showMore);
filter();
