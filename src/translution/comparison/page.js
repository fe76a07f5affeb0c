function light(event) {
  const entry = event.target.closest("[data-entry]")?.dataset.entry;
  document.body.classList.toggle("pointing", entry !== undefined);
  for (const mark of document.querySelectorAll("[data-entry]")) {
    mark.classList.toggle("lit", mark.dataset.entry === entry);
  }
}
document.addEventListener("pointerover", light);
document.addEventListener("focusin", light);

const titles = [...document.querySelectorAll("thead th")];
titles.forEach((title, column) => title.addEventListener("click", () => {
  const sign = title.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  titles.forEach(other => other.removeAttribute("aria-sort"));
  title.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = document.querySelector("tbody");
  const order = (a, b) => {
    if (column === 0) return sign * a.textContent.localeCompare(b.textContent);
    const [x, y] = [a.dataset.value, b.dataset.value];
    return x === "" || y === "" ? (x === "") - (y === "") : sign * (x - y);  // empty cells stay last
  };
  body.append(...[...body.rows].sort((a, b) => order(a.cells[column], b.cells[column])));
}));
