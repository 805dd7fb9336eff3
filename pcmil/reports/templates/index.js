const rows = [...document.querySelectorAll("tbody tr")].map((row) => {
  const cells = [...row.cells].filter((cell) => !cell.matches(".files"));
  return [row, cells.map((cell) => cell.textContent.toLowerCase()).join("\n")];
});

document.getElementById("find").addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const [row, text] of rows) row.hidden = !text.includes(wanted);
  // An empty block that is out of sight would keep its height.
  for (const block of document.querySelectorAll("tbody")) {
    block.hidden = [...block.rows].every((row) => row.hidden);
  }
});
