// The sample browser and the table of works. Text from the run reaches the page only as text nodes.
"use strict";

const PAGE = 100;
const KINDS = ["highlighted", "underlined"];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function format(value) {
  if (value === null) return "–";
  const digits = Number.isInteger(value) ? 0 : 3;
  return value.toLocaleString("en", { minimumFractionDigits: digits });
}

function flags(sample) {
  return sample.flags.map((flag) => element("span", flag === "truncated" ? "flag" : "flag bad", flag));
}

function shade(box, { level, tooltip }) {
  box.classList.add(level === null ? "unscored" : "shaded");
  box.style.setProperty("--level", level);
  if (tooltip) box.title = tooltip;
  return box;
}

function redactedText(cell) {
  const strip = element("div", "strip");
  const place = (box, [start, end]) => {
    box.style.left = `${(100 * start) / cell.length}%`;
    box.style.width = `${(100 * (end - start)) / cell.length}%`;
    strip.append(box);
  };
  for (const one of cell.shaded ?? []) place(shade(element("i"), one), one.span);
  for (const kind of KINDS) {
    for (const span of cell[kind] ?? []) place(element("i", kind), span);
  }
  return element("div", "text", strip, element("em", "", `${format(cell.length)} characters, redacted`));
}

// A page has a browser for each kind of run. `suffix` ends the ids of its elements.
function browse(suffix) {
  const byId = (id) => document.getElementById(id + suffix);
  const data = JSON.parse(byId("sample-data").textContent);
  const metricNumber = (name) => data.metrics.findIndex((metric) => metric.name === name);
  const ranked = data.rankedBy.map(metricNumber);
  const idOrder = new Intl.Collator("en", { numeric: true }).compare;
  const unfolded = new Set();
  const shadeLines = new Map();
  let matching = [];
  let listed = PAGE;
  let current = null;
  const prepared = new Map();

  function groupLabel(sample) {
    const { run, name } = data.groups[sample.group];
    return [...(run ? [element("small", "", run)] : []), element("code", "", name)];
  }

  // Spans count code points, as Python does, whereas a string's indices count UTF-16 units.
  function markedText(cell) {
    const characters = Array.from(data.strings[cell.text]);
    const classes = characters.map(() => "");
    for (const kind of KINDS) {
      for (const [start, end] of cell[kind] ?? []) {
        for (let at = start; at < end; at++) classes[at] += ` ${kind}`;
      }
    }
    const shades = characters.map(() => null);
    for (const one of cell.shaded ?? []) shades.fill(one, ...one.span);
    const box = element("div", "text");
    const cut = (count) => element("em", "", `${format(count)} characters are left out here.`);
    if (cell.before) box.append(cut(cell.before));
    for (let start = 0, end = 1; start < characters.length; end++) {
      if (classes[end] === classes[start] && shades[end] === shades[start]) continue;
      const piece = characters.slice(start, end).join("");
      const marked = classes[start] ? element("mark", classes[start].trim(), piece) : piece;
      box.append(shades[start] ? shadedPiece(marked, shades[start]) : marked);
      start = end;
    }
    if (cell.after) box.append(cut(cell.after));
    if (!data.strings[cell.text].trim()) box.append(element("em", "", "Empty"));
    return box;
  }

  function shadedPiece(piece, one) {
    const box = shade(element("span", "", piece), one);
    box.addEventListener("click", () => {
      const line = shadeLines.get(one);
      if (!line) return;
      shadeLines.forEach((other) => (other.open = other === line));
      line.scrollIntoView({ block: "nearest" });
    });
    return box;
  }

  // A tooltip shows neither on paper nor under a finger, so each shade has a line too.
  function listShades(sample) {
    shadeLines.clear();
    let darkest = null;
    for (const cell of Object.values(sample.cells).filter((cell) => cell.shaded && "text" in cell)) {
      const characters = Array.from(data.strings[cell.text]);
      for (const one of cell.shaded.filter((one) => one.tooltip || one.detail)) {
        const words = [element("bdi", "", characters.slice(...one.span).join("")), element("small", "", one.tooltip ?? "")];
        const head = element(one.detail ? "summary" : "p", "", shade(element("i", "key"), one), element("span", "", ...words));
        const body = one.detail ? [element("h4", "", one.note ?? ""), markedText(one.detail)] : [];
        shadeLines.set(one, element(one.detail ? "details" : "div", "", head, ...body));
        if (one.detail && !(darkest?.level >= one.level)) darkest = one;
      }
    }
    if (darkest) shadeLines.get(darkest).open = true;
    byId("shades").replaceChildren(...shadeLines.values());
  }

  function textBox(cell) {
    if (!cell) return element("div", "text", element("em", "", "None"));
    return "text" in cell ? markedText(cell) : redactedText(cell);
  }

  function pane({ column, label }) {
    const box = element("div", "", element("h4", "", label), textBox(current.cells[column]));
    box.dataset.column = column;
    return box;
  }

  function fold({ column, label }) {
    const box = element("details", "", element("summary", "", label), textBox(current.cells[column]));
    box.dataset.column = column;
    box.open = unfolded.has(column);
    return box;
  }

  function siblingButton(sample) {
    const at = ranked.find((number) => sample.values[number] !== null);
    const measured = at === undefined ? [] : [`${data.metrics[at].name} ${format(sample.values[at])} `];
    const problems = flags(sample).filter((flag) => flag.classList.contains("bad"));
    const button = element("button", "", ...groupLabel(sample), element("small", "", ...measured, ...problems));
    button.setAttribute("aria-pressed", sample === current);
    button.addEventListener("click", () => {
      select(sample);
      byId("siblings").querySelector('[aria-pressed="true"]').focus();
    });
    return button;
  }

  function select(sample) {
    current = sample;
    byId("sample").hidden = !sample;
    Array.from(byId("list").rows).forEach((row, at) => row.setAttribute("aria-current", matching[at] === sample));
    if (!sample) return;
    for (const box of byId("folded").children) unfolded[box.open ? "add" : "delete"](box.dataset.column);

    const placed = (place) => data.texts.filter((text) => text.place === place);
    const present = ({ column }) => column in sample.cells;
    const line = ({ column }) => data.strings[sample.cells[column].text] + (sample.cells[column].after ? "…" : "");
    const fact = (label, value) => element("span", "", `${label} `, element("b", "", element("bdi", "", value)));
    const siblings = data.samples.filter((other) => other.input === sample.input);
    const errors = placed("alert").filter(present);

    byId("sample-id").textContent = sample.id;
    byId("siblings").replaceChildren(...siblings.sort((a, b) => a.group - b.group).map(siblingButton));
    byId("facts").replaceChildren(...placed("line").filter(present).map((text) => fact(text.label, line(text))));
    byId("panes").replaceChildren(
      ...errors.map((text) => element("p", "warnings", `${text.label}: ${line(text)}`)),
      ...placed("pane").map(pane),
    );
    listShades(sample);
    const values = data.metrics.map(({ name }, at) => [name, sample.values[at]]).filter(([, value]) => value !== null);
    byId("values").replaceChildren(...values.map(([name, value]) => fact(name, format(value))));
    byId("folded").replaceChildren(...placed("folded").filter(present).map(fold));
  }

  function drawList() {
    const sorted = metricNumber(byId("sort").value);
    const columns = sorted < 0 ? ranked : [...ranked.filter((at) => at !== sorted), sorted];
    const head = byId("list-head");
    head.replaceChildren(
      head.cells[0],
      head.cells[1],
      ...columns.map((at) => element("th", "number", data.metrics[at].name)),
      element("th", "", "Status"),
    );
    const rows = matching.slice(0, listed).map((sample) => {
      const row = element(
        "tr",
        "",
        element("td", "", element("button", "", element("code", "", sample.id))),
        element("td", "", ...groupLabel(sample)),
        ...columns.map((at) => element("td", "number", format(sample.values[at]))),
        element("td", "", ...flags(sample)),
      );
      row.addEventListener("click", () => select(sample));
      return row;
    });
    byId("list").replaceChildren(...rows);
    byId("more").hidden = matching.length <= listed;
    byId("matches").textContent = `${format(matching.length)} of ${format(data.samples.length)} ${byId("samples").dataset.noun} match`;
  }

  // The rule of the metrics. Its table has every character of this page, and their look-alikes.
  function letters(text) {
    const plain = (character) => (/[\p{L}\p{N}]/u.test(character) ? character.toLowerCase() : "");
    return text.normalize("NFKD").replace(/[^a-z0-9]/gu, (one) => data.foldings[one] ?? plain(one));
  }

  function searchFor(typed) {
    if (!typed) return () => true;
    // Punctuation alone folds to nothing, so it is looked for as it stands.
    const read = letters(typed) ? letters : String;
    if (!prepared.has(read)) prepared.set(read, data.strings.map(read));
    const query = read(typed);
    const found = prepared.get(read).map((text) => text.includes(query));
    const holds = (cell) => found[cell.text] || cell.shaded?.some((one) => found[one.detail?.text]);
    return (sample) => read(sample.id).includes(query) || Object.values(sample.cells).some(holds);
  }

  function ordering() {
    const at = metricNumber(byId("sort").value);
    const byRow = (a, b) => idOrder(a.id, b.id) || a.group - b.group;
    byId("order").disabled = at < 0;
    if (at < 0) return byRow;
    const sign = (data.metrics[at].better === "lower") === (byId("order").value === "worst") ? -1 : 1;
    // A sample without a value is neither the best nor the worst, so it comes last.
    const key = (sample) => (sample.values[at] === null ? Number.MAX_VALUE : sign * sample.values[at]);
    return (a, b) => key(a) - key(b) || byRow(a, b);
  }

  function update() {
    const [group, show] = [byId("group").value, byId("show").value];
    matching = data.samples
      .filter((sample) => !group || sample.group === Number(group))
      .filter((sample) => !show || sample.flags.includes(show) || sample.reason === show)
      .filter(searchFor(byId("search").value.trim()))
      .sort(ordering());
    listed = PAGE;
    drawList();
    byId("list").closest(".list").scrollTop = 0;
    select(matching[0]);
  }

  const held = new Set(data.samples.map((sample) => sample.group));
  data.groups.forEach(({ run, name }, at) => held.has(at) && byId("group").add(new Option(run ? `${run}: ${name}` : name, at)));
  data.metrics.forEach(({ name }) => byId("sort").add(new Option(name, name)));
  byId("sort").add(new Option("id", ""));
  byId("sort").value = data.rankedBy[0] ?? "";

  byId("browser").querySelector(".controls").addEventListener("input", update);
  byId("more").addEventListener("click", () => {
    listed += PAGE;
    drawList();
    select(current);
  });
  byId("list").addEventListener("keydown", (event) => {
    const row = event.target.closest("tr");
    const next = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.querySelector("button").focus();
    next.click();
  });

  byId("browser").hidden = false;
  update();
}

// Numbers sort from the largest and words from A, or the other way on a second click.
function sortable(table) {
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  const headings = Array.from(table.tHead.rows[0].cells);
  headings.forEach((heading, at) =>
    heading.addEventListener("click", () => {
      const isNumber = heading.classList.contains("number");
      const was = heading.getAttribute("aria-sort") ?? (isNumber ? "ascending" : "descending");
      const sign = was === "ascending" ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const order = (a, b) => (isNumber ? a.dataset.value - b.dataset.value : byName(a.textContent, b.textContent));
      // An empty cell is neither the least nor the most, so it comes last.
      const compare = (a, b) => !a.textContent - !b.textContent || sign * order(a, b) || 0;
      const [body] = table.tBodies;
      body.append(...Array.from(body.rows).sort((a, b) => compare(a.cells[at], b.cells[at])));
    }),
  );
  table.addEventListener("click", ({ target }) => {
    const link = target.closest("a");
    if (link) document.getElementById(link.hash.slice(1)).open = true;
  });
}

// Paper cannot be unfolded.
addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open], .folded *, .shades *)");
  closed.forEach((box) => (box.open = true));
  addEventListener("afterprint", () => closed.forEach((box) => (box.open = false)), { once: true });
});

document.querySelectorAll("[data-sortable]").forEach(sortable);
document.querySelectorAll("[data-browser]").forEach((section) => browse(section.dataset.browser));
