// Drawing a text with its marks. Text from the run reaches the page only as text nodes.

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

function shade(box, { level, tooltip }) {
  box.classList.add(level === null ? "unscored" : "shaded");
  box.style.setProperty("--level", level);
  if (tooltip) box.title = tooltip;
  return box;
}

// Spans count code points, as Python does, whereas a string's indices count UTF-16 units.
function marked(text, search, cell = {}, onShade = null) {
  const characters = Array.from(text);
  const classes = characters.map(() => "");
  for (const [kind, spans] of [...KINDS.map((kind) => [kind, cell[kind] ?? []]), ["hit", search.hits(characters)]]) {
    for (const [start, end] of spans) {
      for (let at = start; at < end; at++) classes[at] += ` ${kind}`;
    }
  }
  const shades = characters.map(() => null);
  for (const one of cell.shaded ?? []) shades.fill(one, ...one.span);
  const pieces = [];
  for (let start = 0, end = 1; start < characters.length; end++) {
    if (classes[end] === classes[start] && shades[end] === shades[start]) continue;
    const [words, one] = [characters.slice(start, end).join(""), shades[start]];
    let piece = classes[start] ? element("mark", classes[start].trim(), words) : words;
    if (one) piece = shade(element("span", "", piece), one);
    if (one && onShade) piece.addEventListener("click", () => onShade(one));
    pieces.push(piece);
    start = end;
  }
  return pieces;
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

function textBox(data, cell, search, onShade = null) {
  if (!cell) return element("div", "text", element("em", "", "None"));
  if (!("text" in cell)) return redactedText(cell);
  const text = data.strings[cell.text];
  const cut = (count) => (count ? [element("em", "", `${format(count)} characters are left out here.`)] : []);
  const empty = text.trim() ? [] : [element("em", "", "Empty")];
  return element("div", "text", ...cut(cell.before), ...marked(text, search, cell, onShade), ...cut(cell.after), ...empty);
}
