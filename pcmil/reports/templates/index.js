const rows = [...document.querySelectorAll("tbody tr")].map((row) => {
  const cells = [...row.cells].filter((cell) => !cell.matches(".files"));
  return [row, cells.map((cell) => cell.textContent.toLowerCase()).join("\n")];
});

document.getElementById("find").addEventListener("input", ({ target }) => {
  const wanted = target.value.trim().toLowerCase();
  for (const [row, text] of rows) row.hidden = !text.includes(wanted);
});
