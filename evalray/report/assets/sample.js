// One sample, by itself or beside the same row under the other groups.

function flags(sample) {
  return sample.flags.map((flag) => element("span", flag === "truncated" ? "flag" : "flag bad", flag));
}

function groupLabel(data, sample) {
  const { run, name } = data.groups[sample.group];
  return [...(run ? [element("small", "", run)] : []), element("code", "", name)];
}

function siblingsOf(data, sample) {
  return data.samples.filter((other) => other.input === sample.input).sort((a, b) => a.group - b.group);
}

// The number of the metric that best stands for a sample, if it has any.
function leadOf(data, sample) {
  return data.ranked.find((at) => sample.values[at] !== null);
}

function fact(label, ...value) {
  return element("span", "", `${label} `, element("b", "", element("bdi", "", ...value)));
}

// Fills the `data-part` elements of `article`. `unfolded` has the columns that the reader opened.
function drawSample(article, data, sample, { search, beside = false, unfolded = new Set() }) {
  const fill = (name, nodes) => article.querySelector(`[data-part=${name}]`).replaceChildren(...nodes);
  const placed = (place) => data.texts.filter((text) => text.place === place);
  const present = (place, own = sample) => placed(place).filter(({ column }) => column in own.cells);
  const line = (cell) => [...marked(data.strings[cell.text], search), cell.after ? "…" : ""];
  const facts = (own, texts) => texts.map(({ column, label }) => fact(label, ...line(own.cells[column])));
  const alerts = (own) => present("alert", own).map(({ column, label }) => element("p", "warnings", `${label}: `, ...line(own.cells[column])));
  const shadeLines = listShades(data, sample, search);

  function openShade(one) {
    if (!shadeLines.has(one)) return;
    shadeLines.forEach((other, own) => (other.open = own === one));
    shadeLines.get(one).scrollIntoView({ block: "nearest" });
  }

  function labelled(tag, heading, own, { column, label }) {
    const box = element(tag, "", element(heading, "", label), textBox(data, own.cells[column], search, openShade));
    box.dataset.column = column;
    return box;
  }

  function fold(text) {
    const box = labelled("details", "summary", sample, text);
    box.open = unfolded.has(text.column) || Boolean(box.querySelector(".hit"));
    box.firstChild.addEventListener("click", () => unfolded[box.open ? "delete" : "add"](text.column));
    return box;
  }

  const row = beside ? siblingsOf(data, sample) : [sample];
  const content = (cell) => JSON.stringify([cell?.text, cell?.length, cell?.shaded]);
  const differs = ({ column }) => row.some((other) => content(other.cells[column]) !== content(sample.cells[column]));
  const isOwn = (text) => row.length > 1 && (text.column === "output" || differs(text));

  function card(own) {
    const at = leadOf(data, own);
    const value = at === undefined ? [] : [fact(data.metrics[at].label, format(own.values[at]))];
    return element(
      "div",
      own === sample ? "card chosen" : "card",
      element("h4", "", ...groupLabel(data, own)),
      element("p", "about", ...value, ...facts(own, present("line", own).filter(isOwn)), ...flags(own)),
      ...alerts(own),
      ...placed("pane").filter(isOwn).map((text) => labelled("div", "h5", own, text)),
    );
  }

  fill("id", marked(sample.id, search));
  fill("facts", facts(sample, present("line").filter((text) => !isOwn(text))));
  const shared = placed("pane").filter((text) => !isOwn(text));
  fill("panes", [...(row.length > 1 ? [] : alerts(sample)), ...shared.map((text) => labelled("div", "h4", sample, text))]);
  fill("beside", row.length > 1 ? row.map(card) : []);
  fill("shades", shadeLines.values());
  fill("values", data.metrics.flatMap(({ label }, at) => (sample.values[at] === null ? [] : [fact(label, format(sample.values[at]))])));
  fill("folded", present("folded").map(fold));
  for (const box of article.querySelectorAll(".text")) {
    const first = box.querySelector(".hit");
    if (first) box.scrollTop = first.offsetTop - box.clientHeight / 3;
  }
}

// A tooltip shows neither on paper nor under a finger, so each shade has a line too.
function listShades(data, sample, search) {
  const lines = new Map();
  let darkest = null;
  for (const cell of Object.values(sample.cells).filter((cell) => cell.shaded && "text" in cell)) {
    const characters = Array.from(data.strings[cell.text]);
    for (const one of cell.shaded.filter((one) => one.tooltip || one.detail)) {
      const words = [element("bdi", "", characters.slice(...one.span).join("")), element("small", "", one.tooltip ?? "")];
      const head = element(one.detail ? "summary" : "p", "", shade(element("i", "key"), one), element("span", "", ...words));
      const body = one.detail ? [element("h4", "", one.note ?? ""), textBox(data, one.detail, search)] : [];
      lines.set(one, element(one.detail ? "details" : "div", "", head, ...body));
      if (one.detail && !(darkest?.level >= one.level)) darkest = one;
    }
  }
  const withHits = Array.from(lines.values()).filter((line) => line.querySelector(".hit"));
  for (const line of withHits.length || !darkest ? withHits : [lines.get(darkest)]) line.open = true;
  return lines;
}
