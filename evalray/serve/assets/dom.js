// Small helpers for the page. Text is only ever set as text.

export const $ = (id) => document.getElementById(id);

export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

export const counted = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** A document's id, set apart so that it cannot pass for the page's words or reorder them. */
export const documentName = (id) => element("bdi", { className: "id" }, id);

export function say(target, words, isBad = false) {
  target.replaceChildren(...[words].flat());
  target.classList.toggle("bad", isBad);
}

/** Unlike `disabled`, this leaves the keyboard's focus where it is. */
export function setAvailable(button, isAvailable) {
  button.setAttribute("aria-disabled", !isAvailable);
}

export function onSubmit(form, act) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    if (!event.repeat) form.requestSubmit();
  });
}

export function ignoreStrayClicks() {
  const ignore = (event) => {
    const button = event.target.closest("button");
    // The second half of a double click lands on whatever the first has put there.
    if (button?.getAttribute("aria-disabled") === "true" || (button && event.detail > 1)) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  document.addEventListener("click", ignore, { capture: true });
}

export function isConfirmed(question, verb) {
  const dialog = $("confirm");
  say($("question"), question);
  say(dialog.querySelector(".danger"), verb);
  // The content security policy allows no form to be sent, not even to a dialog.
  for (const button of dialog.querySelectorAll("button")) {
    button.onclick = () => dialog.close(button.value);
  }
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
