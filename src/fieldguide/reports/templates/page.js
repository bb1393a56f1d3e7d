const byName = new Intl.Collator(undefined, { numeric: true }).compare;

// A cell with data-sort holds a number. Cells without a value go last, either way.
function sortBy(header) {
  const table = header.closest("table");
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const rows = [...table.tBodies[0].rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[header.cellIndex]);
    const [x, y] = [a.dataset.sort, b.dataset.sort];
    if (x === undefined) return sign * byName(a.textContent, b.textContent);
    return x && y ? sign * (x - y) : !x - !y;
  });
  for (const row of rows) table.tBodies[0].append(row);
}

for (const header of document.querySelectorAll(".sortable thead th")) {
  const button = document.createElement("button");
  button.append(...header.childNodes);
  header.append(button);
  header.addEventListener("click", () => sortBy(header));
}

addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open], .screen-only)");
  for (const details of closed) details.open = true;
  const restore = () => closed.forEach((details) => (details.open = false));
  addEventListener("afterprint", restore, { once: true });
});
