// The address: #PLACE?KEY=VALUE&..., where PLACE is an element's id and the rest is what is shown.

const address = {
  // Each has `read(query)`, which shows what the address says, and `write(query)`.
  parts: [],
  lastAction: null,
  retry: null,

  parse() {
    const [, place, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
    return { place, query: new URLSearchParams(query) };
  },

  // Steps of one `action`, such as the letters of a search, are undone by one Back.
  save(place, action = null) {
    const query = new URLSearchParams();
    this.parts.forEach((part) => part.write(query));
    const hash = `#${place}${String(query) && "?"}${query}`;
    clearTimeout(this.retry);
    if (hash === location.hash) return;
    try {
      history[action && action === this.lastAction ? "replaceState" : "pushState"]("seen", "", hash);
      this.lastAction = action;
    } catch {
      // Browsers refuse a burst of changes, as from a key that is held down.
      this.retry = setTimeout(() => this.save(place, action), 500);
    }
  },

  // Where the reader has been before, the browser itself scrolls back.
  restore() {
    const { place, query } = this.parse();
    clearTimeout(this.retry);
    this.lastAction = null;
    this.parts.forEach((part) => part.read(query));
    const target = unfold(document.getElementById(place));
    if (history.state) return;
    target?.scrollIntoView();
    history.replaceState("seen", "");
  },

  start() {
    addEventListener("popstate", () => this.restore());
    // Followed as it stands, a link to a section would drop the filters.
    addEventListener("click", (event) => {
      const place = event.target.closest('a[href^="#"]')?.getAttribute("href").slice(1);
      const target = place && document.getElementById(place);
      if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      this.save(place);
      unfold(target).scrollIntoView();
      target.tabIndex = -1;
      target.focus({ preventScroll: true });
    });
    this.restore();
  },
};

function unfold(target) {
  for (let box = target?.closest("details"); box; box = box.parentElement.closest("details")) box.open = true;
  return target;
}
