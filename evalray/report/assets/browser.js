// The list of samples: its filters, its order, and which sample is open.

const PAGE = 100;
const CONTROLS = ["search", "group", "show", "sort", "order"];
const naturally = new Intl.Collator("en", { numeric: true }).compare;

// A sample without a value is neither the best nor the worst, so it comes last.
function ordering(data, at, order) {
  const byRow = (a, b) => naturally(a.id, b.id) || a.group - b.group;
  if (at < 0) return byRow;
  const sign = (data.metrics[at].better === "lower") === (order === "worst") ? -1 : 1;
  const key = (sample) => (sample.values[at] === null ? Number.MAX_VALUE : sign * sample.values[at]);
  return (a, b) => key(a) - key(b) || byRow(a, b);
}

// A page has a browser for each kind of run. `suffix` ends its elements' ids and its address keys.
function browse(suffix) {
  const byId = (id) => document.getElementById(id + suffix);
  const data = JSON.parse(byId("sample-data").textContent);
  const metricNumber = (name) => data.metrics.findIndex((metric) => metric.name === name);
  data.ranked = data.rankedBy.map(metricNumber).filter((at) => at >= 0);
  const groupNames = data.groups.map(({ run, name }) => (run ? `${run}: ${name}` : name));
  const searchFor = searcher(data);
  const scroller = byId("list").closest(".list");
  const view = { search: searchFor(""), beside: false, unfolded: new Set() };
  let matching = [];
  let listed = PAGE;
  let current = null;
  // Until the reader acts, the address says nothing of this browser.
  let isChosen = false;

  function button(isPressed, act, ...label) {
    const made = element("button", "", ...label);
    made.setAttribute("aria-pressed", isPressed);
    made.addEventListener("click", () => {
      const at = Array.from(made.parentElement.children).indexOf(made);
      act();
      byId("siblings").children[at].focus({ preventScroll: true });
    });
    return made;
  }

  function drawSiblings() {
    const row = siblingsOf(data, current);
    const buttons = row.map((sample) => {
      const at = leadOf(data, current) ?? leadOf(data, sample);
      const problems = flags(sample).filter((flag) => flag.classList.contains("bad"));
      const about = element("small", "", at === undefined ? "" : `${format(sample.values[at])} `, ...problems);
      return button(sample === current, () => choose(sample), ...groupLabel(data, sample), about);
    });
    const toggle = () => {
      view.beside = !view.beside;
      choose(current);
    };
    if (row.length > 1) buttons.push(button(view.beside, toggle, element("b", "", "Side by side")));
    byId("siblings").replaceChildren(...buttons);
    const [lead, absent] = [data.metrics[leadOf(data, current)], current.siblings - row.length];
    const told = [lead && `Under each name: ${lead.label}.`, absent > 0 && `This file lacks ${format(absent)} more of this row's samples.`];
    byId("row-note").textContent = told.filter(Boolean).join(" ");
  }

  function drawCurrent() {
    const rows = Array.from(byId("list").rows);
    const stop = rows[matching.indexOf(current)] ?? rows[0];
    rows.forEach((row, at) => {
      row.setAttribute("aria-current", matching[at] === current);
      row.querySelector("button").tabIndex = row === stop ? 0 : -1;
    });
    byId("sample").hidden = !current;
    if (!current) return;
    drawSiblings();
    drawSample(byId("sample"), data, current, view);
  }

  function choose(sample, action = null) {
    [current, isChosen, byId("absent").hidden] = [sample, true, true];
    drawCurrent();
    address.save(byId("sample").id, action && action + suffix);
  }

  function drawList() {
    const sorted = metricNumber(byId("sort").value);
    const columns = sorted < 0 ? data.ranked : [...data.ranked.filter((at) => at !== sorted), sorted];
    const head = byId("list-head");
    const headings = columns.map((at) => element("th", "number", data.metrics[at].label));
    head.replaceChildren(head.cells[0], head.cells[1], ...headings, element("th", "", "Status"));
    const rows = matching.slice(0, listed).map((sample) => {
      const row = element(
        "tr",
        "",
        element("td", "", element("button", "", element("code", "", ...marked(sample.id, view.search)))),
        element("td", "", ...groupLabel(data, sample)),
        ...columns.map((at) => element("td", "number", format(sample.values[at]))),
        element("td", "", ...flags(sample)),
      );
      row.addEventListener("click", () => {
        choose(sample);
        const { top } = byId("panes").getBoundingClientRect();
        if (top > innerHeight - 120) byId("sample").scrollIntoView();
      });
      return row;
    });
    byId("list").replaceChildren(...rows);
    byId("more").hidden = matching.length <= listed;
    byId("matches").textContent = `${format(matching.length)} of ${format(data.samples.length)} ${byId("samples").dataset.noun} match`;
    const metric = data.metrics[sorted];
    byId("meaning").textContent = metric?.meaning ? `${metric.label}: ${metric.meaning}` : "";
  }

  function filter() {
    const [group, show, sorted] = [byId("group").value, byId("show").value, metricNumber(byId("sort").value)];
    view.search = searchFor(byId("search").value.trim());
    byId("order").disabled = sorted < 0;
    matching = data.samples
      .filter((sample) => !group || groupNames[sample.group] === group)
      .filter((sample) => !show || sample.flags.includes(show) || sample.reason === show)
      .filter(view.search.matches)
      .sort(ordering(data, sorted, byId("order").value));
    listed = PAGE;
  }

  const listUpTo = (at) => (listed = Math.max(listed, PAGE * Math.ceil((at + 1) / PAGE)));

  function read(query) {
    const given = (key) => query.get(key + suffix);
    for (const key of CONTROLS) {
      byId(key).value = given(key) ?? defaults[key];
      if (byId(key).selectedIndex < 0) byId(key).value = defaults[key];
    }
    filter();
    const row = data.samples.filter((sample) => sample.id === given("id"));
    const named = row.find((sample) => given("under") === null || groupNames[sample.group] === given("under"));
    [current, isChosen, view.beside] = [named ?? matching[0] ?? null, Boolean(named), given("beside") !== null];
    byId("absent").hidden = Boolean(named) || given("id") === null;
    listUpTo(matching.indexOf(current));
    drawList();
    drawCurrent();
    const open = byId("list").rows[matching.indexOf(current)];
    scroller.scrollTop = open ? open.offsetTop - scroller.clientHeight / 2 : 0;
  }

  function write(query) {
    const set = (key, value) => query.set(key + suffix, value);
    CONTROLS.filter((key) => byId(key).value !== defaults[key]).forEach((key) => set(key, byId(key).value));
    if (isChosen && current) set("id", current.id), set("under", groupNames[current.group]);
    if (view.beside) set("beside", "1");
  }

  const held = new Set(data.samples.map((sample) => sample.group));
  groupNames.forEach((name, at) => held.has(at) && byId("group").add(new Option(name, name)));
  data.metrics.forEach(({ name, label }) => byId("sort").add(new Option(label, name)));
  byId("sort").add(new Option("Id", ""));
  const defaults = { search: "", group: "", show: "", sort: data.metrics[data.ranked[0]]?.name ?? "", order: "worst" };

  for (const key of CONTROLS) {
    byId(key).addEventListener("input", () => {
      filter();
      drawList();
      scroller.scrollTop = 0;
      const stays = key === "sort" || key === "order" || (isChosen && matching.includes(current));
      if (!stays) [current, isChosen] = [matching[0] ?? null, false];
      isChosen ||= stays;
      byId("absent").hidden = true;
      drawCurrent();
      address.save(byId("samples").id, key === "search" ? key + suffix : null);
    });
  }
  byId("more").addEventListener("click", () => {
    listed += PAGE;
    drawList();
    drawCurrent();
  });
  byId("list").addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    const at = Math.max(0, Math.min(event.target.closest("tr").sectionRowIndex + step, matching.length - 1));
    if (at >= listed) listUpTo(at), drawList();
    choose(matching[at], "keys");
    byId("list").rows[at].querySelector("button").focus();
  });

  byId("browser").hidden = false;
  address.parts.push({ read, write });
  onPaper(byId, data, () => ({ matching, view, sorted: metricNumber(byId("sort").value), chosen: isChosen ? current : null }));
}
