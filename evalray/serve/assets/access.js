// The key, and what the server offers to its holder.

import { call, hasKey, useKey, whenKeyIsRefused } from "./api.js";
import { $, onSubmit, say } from "./dom.js";
import { forgetEverything } from "./storage.js";

let latest = 0;

/** `onOffer` is given the methods' names and whether the key is the admin's, whenever known. */
export function startAccess(onOffer) {
  onSubmit($("key-form"), () => {
    useKey($("key").value.trim());
    $("key").value = "";
    connect(onOffer);
  });
  whenKeyIsRefused((problem) => show({ problem }));
  $("forget").addEventListener("click", forgetEverything);
  $("reconnect").addEventListener("click", () => connect(onOffer));
  connect(onOffer);
}

async function connect(onOffer) {
  const attempt = ++latest;
  show({ role: "Connecting…" });
  const [models, listing] = await Promise.allSettled([
    call("GET", "models"),
    hasKey() ? call("GET", "blocklist?limit=1") : null,
  ]);
  if (attempt !== latest) return;
  const isAdmin = Boolean(listing.value);
  show({ isAdmin, ...standing(models.reason, listing.reason, isAdmin) });
  onOffer(models.value?.data.map(({ id }) => id) ?? [], isAdmin);
}

function standing(modelsError, listingError, isAdmin) {
  if (modelsError) return { problem: modelsError };
  if (!listingError) return { role: isAdmin ? "Admin key in use" : "" };
  if (listingError.code === "admin_key_not_set") return { role: "This server has no admin key" };
  return listingError.status === 403 ? { role: "API key in use" } : { problem: listingError };
}

function show({ role = "", problem = null, isAdmin = false }) {
  say($("role"), role);
  $("key-entry").hidden = isAdmin;
  $("forget").hidden = !hasKey();
  $("access-problem").hidden = !problem;
  say($("access-problem").firstElementChild, problem?.message ?? "");
  $("reconnect").hidden = problem?.status === 401;
}
