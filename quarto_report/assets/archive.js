// The archive page loads one table of rows at a time: the one that its URL names, or the held-out answers.
const choices = [...document.querySelectorAll("a[data-table]")];
const named = (name) => choices.find((link) => link.dataset.table === name);
const chosen = named(new URLSearchParams(location.search).get("table")) ?? named("answers/heldout.parquet");
if (chosen) {
  chosen.setAttribute("aria-current", "true");
  document.getElementById("shown-table").textContent = chosen.dataset.table;
  document.head.append(Object.assign(document.createElement("script"), { src: chosen.dataset.script }));
}

// A link to a folded table unfolds it.
function unfoldTarget() {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (target?.matches("details")) target.open = true;
}
addEventListener("hashchange", unfoldTarget);
unfoldTarget();
