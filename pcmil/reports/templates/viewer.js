// The controls of a slide's page. maps/viewer.py writes its data and pictures.

const FINEST_UM = 0.1; // a screen pixel, at the greatest zoom
const SCALE_BAR_PX = 160;

const element = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const show = (node, shown) => node.toggleAttribute("hidden", !shown);

const data = JSON.parse(element("data").textContent);
const map = element("map");
// Kept apart from its slider, which would round the first value to a step.
let threshold = data.threshold;

function drawControls() {
  const layer = document.querySelector("[name=layer]:checked")?.value;
  const context = data.contexts[layer];
  const opacity = element("opacity").valueAsNumber;
  for (const image of all("#overlay image")) show(image, image.dataset.layer === layer);
  element("overlay").setAttribute("opacity", opacity);
  element("unstain").setAttribute("opacity", layer ? Math.min(2 * opacity, 1) : 0);
  element("opacity-text").textContent = `${Math.round(100 * opacity)}%`;
  show(element("probability-key"), context);
  show(element("attention-key"), !context);
  show(element("outlines"), element("show-outlines").checked);
  show(element("borders"), context && element("show-borders").checked);
  element("threshold").disabled = element("show-borders").disabled = !context;
  element("threshold-text").textContent = `≥ ${threshold}`;
  element("confident").textContent = "";
  if (context) drawBorders(context);
}

function drawBorders({ lines, low, high, probability, title }) {
  const drawn = lines.filter((_, i) => low[i] < threshold && threshold <= high[i]);
  const path = drawn.map((ends) => `M${ends}`).join("");
  for (const node of all("#borders path")) node.setAttribute("d", path);
  const count = probability.filter((value) => value >= threshold).length;
  element("confident").textContent = `${count} of ${probability.length} regions of ${title}.`;
}

function drawScaleBar({ zoom }) {
  const longest = (SCALE_BAR_PX / zoom) * data.mpp;
  const unit = 10 ** Math.floor(Math.log10(longest));
  const length = unit * ([5, 2].find((step) => unit * step <= longest) ?? 1);
  element("scale-bar").style.width = `${(length / data.mpp) * zoom}px`;
  element("scale-text").textContent = length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
}

function readOut(point) {
  const [x, y] = camera.toWorld(point);
  const { tiles } = data;
  const within = (start, at) => start <= at && at < start + tiles.side;
  const tile = tiles.x.findIndex((left, i) => within(left, x) && within(tiles.y[i], y));
  show(element("readout"), tile >= 0);
  if (tile < 0) return;
  element("readout").textContent = [
    ...Object.values(data.contexts).map((c) => `${c.title}: ${c.text[c.ofTile[tile]]}`),
    `Attention: ${tiles.attention[tile]}× average`,
  ].join("\n");
}

function goToTile(detail) {
  const [x, y, side] = ["x", "y", "width"].map((name) => detail[name].baseVal.value);
  for (const name of ["x", "y", "width", "height"]) {
    element("chosen").setAttribute(name, detail.getAttribute(name));
  }
  const around = detail.hasAttribute("href") ? side / 8 : side * 8;
  camera.show([x - around, y - around, x + side + around, y + side + around]);
  // The tile was chosen to be looked at, so nothing should lie on it.
  setBare(detail.hasAttribute("href"));
  readOut([0, 0]);
}

function setBare(bare) {
  map.classList.toggle("bare", bare);
  show(element("unhide"), bare);
}

const limits = data.focus.map((edge, i) => (i < 2 ? Math.min : Math.max)(edge, data.scan[i]));
const camera = new Camera(
  map, element("world"), data.focus, limits, data.mpp / FINEST_UM, drawScaleBar,
);

// What is drawn twice is stored once.
for (const line of all("#outlines .outline")) {
  line.setAttribute("d", line.previousElementSibling.getAttribute("d"));
}
all("#top-tiles button").forEach((button, rank) => {
  const detail = all(".detail")[rank];
  const picture = button.querySelector("img");
  if (picture) detail.setAttribute("href", picture.src);
  button.addEventListener("click", () => goToTile(detail));
});

element("zoom-in").addEventListener("click", () => camera.zoomBy(ZOOM_STEP));
element("zoom-out").addEventListener("click", () => camera.zoomBy(1 / ZOOM_STEP));
element("fit").addEventListener("click", () => {
  camera.fit();
  setBare(false);
});
element("unhide").addEventListener("click", () => setBare(false));
element("threshold").addEventListener("input", ({ target }) => (threshold = target.valueAsNumber));
document.querySelector("aside").addEventListener("input", () => {
  setBare(false);
  drawControls();
});
for (const type of ["pointermove", "pointerdown"]) {
  map.addEventListener(type, (event) => readOut(camera.pointOf(event)));
}
map.addEventListener("keyup", () => readOut([0, 0]));
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key.toLowerCase() === "h") setBare(!map.classList.contains("bare"));
});
drawControls();
