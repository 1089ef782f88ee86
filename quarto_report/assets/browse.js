// A table with search, filters and pages. Text enters the page only through textContent.
// A row has `cells`, each [text, note], and `groups`, with one value for each filter.
function browse(name, { columns, filters, rows, prose }) {
  const PAGE = 25;
  const root = document.getElementById(`browser-${name}`);
  const add = (parent, tag, text = "", properties = {}) =>
    parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }, properties));

  const controls = add(root, "div", "", { className: "controls" });
  const search = add(add(controls, "label", "Search"), "input", "", { type: "search" });
  const menus = filters.map((filter, at) => {
    const menu = add(add(controls, "label", filter), "select", "", { name: filter });
    const values = [...new Set(rows.map((row) => row.groups[at]))].sort();
    for (const value of ["all", ...values]) add(menu, "option", value);
    return { menu, accepts: (row) => !menu.selectedIndex || row.groups[at] === values[menu.selectedIndex - 1] };
  });
  const status = add(root, "p", "", { className: "source" });
  status.setAttribute("role", "status");
  const table = add(add(root, "div", "", { className: "scroll" }), "table", "", { className: prose ? "prose" : "" });
  const head = add(add(table, "thead"), "tr");
  for (const column of columns) add(head, "th", column);
  const body = add(table, "tbody");
  const more = add(root, "button", "Show more", { type: "button" });

  const plain = (text) => text.toLowerCase().replaceAll("−", "-");
  for (const row of rows) row.text = plain([...row.cells.flat(), ...row.groups].join(" "));
  let found = rows;

  function showMore() {
    for (const row of found.slice(body.rows.length, body.rows.length + PAGE)) {
      const line = add(body, "tr");
      row.cells.forEach(([text, note], at) => {
        const cell = add(line, "td");
        cell.dataset.column = columns[at];
        add(cell, "span", text, { className: prose ? "said" : "" });
        if (note) add(cell, "small", note, { className: prose ? "" : "range" });
      });
    }
    status.textContent = `Showing ${body.rows.length} of ${found.length} matching rows, from ${rows.length}.`;
    more.hidden = body.rows.length === found.length;
  }

  function refresh() {
    const words = plain(search.value).split(/\s+/);
    found = rows.filter((row) => menus.every((m) => m.accepts(row)) && words.every((w) => row.text.includes(w)));
    body.replaceChildren();
    showMore();
  }

  controls.addEventListener("input", refresh);
  more.addEventListener("click", showMore);
  refresh();
}
