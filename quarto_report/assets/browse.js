// Tables that can be searched, filtered and sorted. Text enters the page only through textContent.
const PAGE_ROWS = 25;
const FEWEST_TO_SORT = 4;

const add = (parent, tag, text = "", properties = {}) =>
  parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }, properties));
// As a keyboard would type it.
const plain = (text) => text.toLowerCase().replaceAll("−", "-").replace(/[‘’]/g, "'").replace(/[“”]/g, '"');
const natural = new Intl.Collator("en", { numeric: true }).compare;

// By number if the whole column holds numbers. Missing values come last either way.
function sorted(rows, textOf, sign) {
  const isMissing = (row) => ["", "–"].includes(textOf(row));
  const number = (row) => Number(plain(textOf(row)).replaceAll(",", ""));
  const given = rows.filter((row) => !isMissing(row));
  const isNumeric = !given.map(number).some(Number.isNaN);
  const compare = isNumeric ? (a, b) => number(a) - number(b) : (a, b) => natural(textOf(a), textOf(b));
  return [...given.sort((a, b) => sign * compare(a, b)), ...rows.filter(isMissing)];
}

// What a row must hold: each quoted phrase, each "feature 240", and each other word.
// A word matches the start of a word, and a number only a whole number.
function patterns(query) {
  const terms = plain(query).matchAll(/"([^"]*)"?|((?:(?:context|answer)\s+)?feature\s+\d+\b|\S+)/g);
  return [...terms].map(([, phrase, word]) => {
    const term = (phrase ?? word).trim();
    const escaped = term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "\\s+");
    const before = /^\d/.test(term) ? "(?<![a-z\\d]|\\d[.,])" : /^[a-z]/.test(term) ? "(?<![a-z\\d])" : "";
    const after = /(^|\s)\d+$/.test(term) ? "(?![.,]?\\d)" : "";
    return new RegExp(before + escaped + after);
  });
}

function sortButton(heading, column, onClick) {
  add(heading, "button", column, { type: "button", title: "Sort by this column" }).addEventListener("click", onClick);
}

// A searchable table, whose view is kept in the URL's query.
// A row has `cells`, each [text, note, link], and `groups`, with a value or a list of them for each filter.
// The first `keys` columns name a row, and share the one cell that stays in view on a phone.
function browse(name, { columns, filters, rows, prose, keys = 1 }) {
  const root = document.getElementById(`browser-${name}`);
  for (const row of rows) {
    // A linked number is found by its column's name too, as in "context feature 240".
    const texts = row.cells.map(([text, note = "", link], at) => `${link ? columns[at] : ""} ${text} ${note}`);
    row.text = plain(texts.join(" "));
    row.groups = row.groups.map((group) => [group].flat());
  }

  root.replaceChildren();
  const controls = add(root, "div", "", { className: "controls" });
  const search = add(add(controls, "label", "Search"), "input", "", { type: "search", autocomplete: "off" });
  const menus = filters.map((filter, at) => {
    const values = [...new Set(rows.flatMap((row) => row.groups[at]))].sort(natural);
    return menu(filter, filter, [["", "all"], ...values.map((value) => [value, value])]);
  });
  // On a phone, prose has no headings to click.
  const orders = columns.flatMap((column) => [[column, `${column} ▲`], [`-${column}`, `${column} ▼`]]);
  const order = menu("Sort by", "sort", [["", "as listed"], ...orders]);
  order.parentNode.className = prose ? "order" : "order unneeded";
  const status = add(root, "p", "", { className: "source" });
  status.setAttribute("role", "status");
  const table = add(add(root, "div", "", { className: "scroll" }), "table", "", { className: prose ? "prose" : "" });
  const headings = cellsOf(add(add(table, "thead"), "tr"), "th");
  columns.forEach((column, at) =>
    sortButton(headings[at], column, () => go("sort", query().get("sort") === column ? `-${column}` : column)),
  );
  const body = add(table, "tbody");
  const more = add(root, "button", "Show more", { type: "button" });
  let matching = rows;
  let typing = false;

  const query = () => new URLSearchParams(location.search);

  function menu(label, key, options) {
    const select = add(add(controls, "label", label), "select", "", { name: key, autocomplete: "off" });
    for (const [value, text] of options) add(select, "option", text, { value });
    select.addEventListener("change", () => go(key, select.value));
    return select;
  }

  function cellsOf(line, tag) {
    if (keys === 1) return columns.map(() => add(line, tag));
    const shared = add(line, tag);
    return columns.map((_, at) => (at < keys ? add(shared, "div") : add(line, tag)));
  }

  // Back undoes a whole search, and not one letter of it.
  function go(key, value) {
    const url = new URL(location);
    url.hash = "";
    if (value) url.searchParams.set(key, value);
    else url.searchParams.delete(key);
    history[typing && key === "q" ? "replaceState" : "pushState"](null, "", url);
    refresh();
    typing = key === "q";
  }

  function showMore() {
    for (const row of matching.slice(body.rows.length, body.rows.length + PAGE_ROWS)) {
      cellsOf(add(body, "tr"), "td").forEach((cell, at) => {
        const [text, note, link] = row.cells[at];
        cell.dataset.column = columns[at];
        add(cell, link ? "a" : "span", text, link ? { href: link } : { className: prose ? "said" : "" });
        if (note) add(cell, "small", note, { className: prose ? "" : link ? "name" : "range" });
      });
    }
    const counts = [body.rows.length, matching.length, rows.length].map((count) => count.toLocaleString("en"));
    status.textContent = `Showing ${counts[0]} of ${counts[1]} matching rows, from ${counts[2]}.`;
    more.hidden = body.rows.length === matching.length;
  }

  function refresh() {
    const view = query();
    const wanted = filters.map((filter) => view.get(filter) ?? "");
    const terms = patterns(view.get("q") ?? "");
    search.value = view.get("q") ?? "";
    order.value = view.get("sort") ?? "";
    menus.forEach((select, at) => {
      if (![...select.options].some((option) => option.value === wanted[at])) add(select, "option", wanted[at], { value: wanted[at] });
      select.value = wanted[at];
    });
    matching = rows.filter(
      (row) => wanted.every((value, at) => !value || row.groups[at].includes(value)) && terms.every((term) => term.test(row.text)),
    );
    columns.forEach((column, at) => {
      const sign = (view.get("sort") === column) - (view.get("sort") === `-${column}`);
      headings[at].setAttribute("aria-sort", ["descending", "none", "ascending"][sign + 1]);
      if (sign) matching = sorted(matching, (row) => row.cells[at][0], sign);
    });
    typing = false;
    body.replaceChildren();
    showMore();
  }

  search.addEventListener("input", () => go("q", search.value));
  more.addEventListener("click", showMore);
  addEventListener("popstate", refresh);
  addEventListener("pageshow", (event) => {
    refresh();
    // A shared or restored view opens at its table. A page that the browser kept whole stays where it was.
    const hasView = ["q", "sort", ...filters].some((key) => query().has(key));
    if (hasView && !location.hash && !event.persisted) root.scrollIntoView();
  });
  refresh();
}

// A table that the page holds whole.
function makeSortable(table) {
  const rows = [...table.tBodies[0].rows];
  if (rows.length < FEWEST_TO_SORT) return;
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, at) => {
    const column = heading.textContent;
    heading.replaceChildren();
    sortButton(heading, column, () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      // An estimate stands before its interval.
      table.tBodies[0].append(...sorted(rows, (row) => row.cells[at]?.firstChild?.textContent.trim() ?? "", sign));
    });
  });
}

addEventListener("load", () => {
  // On a phone the menu scrolls sideways.
  const current = document.querySelector("nav [aria-current]");
  if (current) current.closest("nav").scrollLeft = current.offsetLeft - innerWidth / 3;
  document.querySelectorAll(":not(.browser) > .scroll > table:has(thead)").forEach(makeSortable);
  // A table that is still waiting had a missing or damaged data file.
  for (const waiting of document.querySelectorAll(".browser > .loading")) {
    waiting.className = "notice";
    waiting.setAttribute("role", "alert");
    waiting.textContent = "This table’s data could not be loaded. Reload the page, or use the data files that it links to.";
  }
});
