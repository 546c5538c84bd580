// What outlives a reload. Keys and unprotected answers are among it, so it never outlives the tab.

import { $, say } from "./dom.js";

// Several servers may share one host, under different paths.
const PREFIX = `evalray:${location.pathname}:`;
const unsaved = new Set();
let isForgotten = false;

export function load(name, otherwise) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

export function save(name, value) {
  if (isForgotten) return;
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    unsaved.delete(name);
  } catch {
    unsaved.add(name);
  }
  const warning = "The browser has no room to keep all of this page, so a reload will lose some.";
  say($("storage-problem"), unsaved.size ? warning : "");
}

export function forgetEverything() {
  isForgotten = true;
  try {
    const ours = Object.keys(sessionStorage).filter((name) => name.startsWith(PREFIX));
    for (const name of ours) sessionStorage.removeItem(name);
  } finally {
    location.reload();
  }
}

export function keepFields() {
  for (const field of document.querySelectorAll("[data-kept]")) {
    field.value = load(field.id, field.value);
    field.addEventListener("input", () => save(field.id, field.value));
  }
  // The Back button can revive a page that still holds what has since been forgotten.
  addEventListener("pageshow", (event) => {
    if (!event.persisted) return;
    isForgotten = true;
    location.reload();
  });
}

/** Sets a field as typing would, so that it is kept. */
export function fill(field, value) {
  field.value = value;
  field.dispatchEvent(new Event("input"));
}
