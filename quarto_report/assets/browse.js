// A table with search, filters, sorting and pages. Its view is kept in the URL's query.
// Text enters the page only through textContent.
// A row has `cells`, each [text, note, link], and `groups`, with a value or a list of them for each filter.
function browse(name, { columns, filters, rows, prose }) {
  const PAGE = 25;
  const root = document.getElementById(`browser-${name}`);
  const add = (parent, tag, text = "", properties = {}) =>
    parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }, properties));
  const plain = (text) => text.toLowerCase().replaceAll("−", "-");
  const natural = new Intl.Collator("en", { numeric: true }).compare;
  for (const row of rows) {
    row.text = plain(row.cells.map((cell) => cell.slice(0, 2).join(" ")).join(" "));
    row.groups = row.groups.map((group) => [group].flat());
  }

  root.replaceChildren();
  const controls = add(root, "div", "", { className: "controls" });
  const search = add(add(controls, "label", "Search"), "input", "", { type: "search", autocomplete: "off" });
  const menus = filters.map((filter, at) => {
    const menu = add(add(controls, "label", filter), "select", "", { name: filter, autocomplete: "off" });
    add(menu, "option", "all", { value: "" });
    for (const value of [...new Set(rows.flatMap((row) => row.groups[at]))].sort(natural)) add(menu, "option", value, { value });
    menu.addEventListener("change", () => go(filter, menu.value));
    return menu;
  });
  const status = add(root, "p", "", { className: "source" });
  status.setAttribute("role", "status");
  const table = add(add(root, "div", "", { className: "scroll" }), "table", "", { className: prose ? "prose" : "" });
  const head = add(add(table, "thead"), "tr");
  const headings = columns.map((column) => {
    const heading = add(head, "th");
    const button = add(heading, "button", column, { type: "button", title: "Sort by this column" });
    button.addEventListener("click", () => go("sort", query().get("sort") === column ? `-${column}` : column));
    return heading;
  });
  const body = add(table, "tbody");
  const more = add(root, "button", "Show more", { type: "button" });
  let found = rows;
  let typing = false;

  const query = () => new URLSearchParams(location.search);

  // Back undoes a whole search, and not one letter of it.
  function go(key, value) {
    const url = new URL(location);
    if (value) url.searchParams.set(key, value);
    else url.searchParams.delete(key);
    history[typing && key === "q" ? "replaceState" : "pushState"](null, "", url);
    refresh();
    typing = key === "q";
  }

  // A word matches the start of a word, and a number only a whole number.
  function pattern(word) {
    const escaped = word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
    if (/^\d+$/.test(word)) return new RegExp(`(?<![\\p{L}\\d]|\\d[.,])${escaped}(?![.,]?\\d)`, "u");
    return new RegExp((/^[a-z\d]/.test(word) ? "(?<![a-z\\d])" : "") + escaped);
  }

  function sorted(some, at, sign) {
    const key = (row) => (prose ? row.cells[at][0] : parseFloat(plain(row.cells[at][0]).replaceAll(",", "")));
    const compare = prose ? natural : (a, b) => a - b;
    return some.sort((a, b) => Number.isNaN(key(a)) - Number.isNaN(key(b)) || sign * compare(key(a), key(b)));
  }

  function showMore() {
    for (const row of found.slice(body.rows.length, body.rows.length + PAGE)) {
      const line = add(body, "tr");
      row.cells.forEach(([text, note, link], at) => {
        const cell = add(line, "td");
        cell.dataset.column = columns[at];
        add(cell, link ? "a" : "span", text, link ? { href: link } : { className: prose ? "said" : "" });
        if (note) add(cell, "small", note, { className: prose ? "" : link ? "name" : "range" });
      });
    }
    status.textContent = `Showing ${body.rows.length} of ${found.length} matching rows, from ${rows.length}.`;
    more.hidden = body.rows.length === found.length;
  }

  function refresh() {
    const view = query();
    const wanted = filters.map((filter) => view.get(filter) ?? "");
    const words = plain(view.get("q") ?? "").split(/\s+/).map(pattern);
    search.value = view.get("q") ?? "";
    menus.forEach((menu, at) => {
      if (![...menu.options].some((option) => option.value === wanted[at])) add(menu, "option", wanted[at], { value: wanted[at] });
      menu.value = wanted[at];
    });
    found = rows.filter(
      (row) => wanted.every((value, at) => !value || row.groups[at].includes(value)) && words.every((word) => word.test(row.text)),
    );
    columns.forEach((column, at) => {
      const sign = (view.get("sort") === column) - (view.get("sort") === `-${column}`);
      headings[at].setAttribute("aria-sort", ["descending", "none", "ascending"][sign + 1]);
      if (sign) found = sorted(found, at, sign);
    });
    typing = false;
    body.replaceChildren();
    showMore();
  }

  search.addEventListener("input", () => go("q", search.value));
  more.addEventListener("click", showMore);
  addEventListener("popstate", refresh);
  addEventListener("pageshow", refresh);
  refresh();
}

// A table that is still waiting once the page has loaded had a missing or damaged data file.
addEventListener("load", () => {
  for (const waiting of document.querySelectorAll(".browser > .loading")) {
    waiting.className = "notice";
    waiting.setAttribute("role", "alert");
    waiting.textContent = "This table’s data could not be loaded. Reload the page, or use the data files that it links to.";
  }
});
