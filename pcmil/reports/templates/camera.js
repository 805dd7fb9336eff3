// Pan and zoom. The world is in the slide's level-0 pixels, and the screen in CSS pixels.

const ZOOM_STEP = 1.5;
const PAN_STEP = 80;
const ARROWS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

class Camera {
  #pointers = new Map();
  #atHome = true;

  // `home` is the box to show first, and `limits` the one that the centre stays in.
  constructor(screen, world, home, limits, maxZoom, onMove) {
    Object.assign(this, { screen, world, home, limits, maxZoom, onMove });
    this.fit();
    new ResizeObserver(() => (this.#atHome ? this.fit() : this.pan(0, 0))).observe(screen);
    screen.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    screen.addEventListener("dblclick", (event) => this.zoomBy(2, this.pointOf(event)));
    document.addEventListener("keydown", (event) => this.#key(event));
    screen.addEventListener("pointermove", (event) => this.#drag(event));
    screen.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      screen.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, this.pointOf(event));
    });
    for (const end of ["pointerup", "pointercancel"]) {
      screen.addEventListener(end, (event) => this.#pointers.delete(event.pointerId));
    }
  }

  // A point on the screen, from its centre.
  pointOf({ clientX, clientY }) {
    const { x, y, width, height } = this.screen.getBoundingClientRect();
    return [clientX - x - width / 2, clientY - y - height / 2];
  }

  toWorld([x, y]) {
    return [this.x + x / this.zoom, this.y + y / this.zoom];
  }

  fit() {
    this.show(this.home);
    this.#atHome = true;
  }

  show(box) {
    this.#move((box[0] + box[2]) / 2, (box[1] + box[3]) / 2, this.#zoomFor(box));
  }

  pan(dx, dy) {
    this.#move(this.x - dx / this.zoom, this.y - dy / this.zoom, this.zoom);
  }

  zoomBy(factor, point = [0, 0]) {
    const [x, y] = this.toWorld(point);
    const zoom = this.#allowed(this.zoom * factor);
    this.#move(x - point[0] / zoom, y - point[1] / zoom, zoom);
  }

  #zoomFor([left, top, right, bottom]) {
    const { width, height } = this.screen.getBoundingClientRect();
    return Math.min((width || 1) / (right - left), (height || 1) / (bottom - top));
  }

  #allowed(zoom) {
    return Math.min(Math.max(zoom, this.#zoomFor(this.limits) / 2), this.maxZoom);
  }

  #move(x, y, zoom) {
    const [left, top, right, bottom] = this.limits;
    const { width, height } = this.screen.getBoundingClientRect();
    this.#atHome = false;
    this.x = Math.min(Math.max(x, left), right);
    this.y = Math.min(Math.max(y, top), bottom);
    this.zoom = this.#allowed(zoom);
    const shift = [width / 2 - this.x * this.zoom, height / 2 - this.y * this.zoom];
    this.world.setAttribute("transform", `translate(${shift}) scale(${this.zoom})`);
    this.onMove(this);
  }

  #wheel(event) {
    event.preventDefault();
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    // A touch pad's pinch arrives as small steps of the wheel with Ctrl held.
    const steps = Math.min(Math.max(event.deltaY * pixels * (event.ctrlKey ? 4 : 1), -200), 200);
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(-event.deltaX * pixels, 0);
    else this.zoomBy(Math.exp(-steps / 400), this.pointOf(event));
  }

  #drag(event) {
    const from = this.#pointers.get(event.pointerId);
    if (!from) return;
    const to = this.pointOf(event);
    this.#pointers.set(event.pointerId, to);
    const other = [...this.#pointers.values()].find((point) => point !== to);
    if (!other) return this.pan(to[0] - from[0], to[1] - from[1]);
    const reach = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
    this.zoomBy(reach(to) / reach(from), other);
  }

  #key(event) {
    const { key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const inControl = event.target.matches("input"); // where arrows choose and slide
    if (key in ARROWS && !inControl) this.pan(...ARROWS[key].map((step) => step * PAN_STEP));
    else if (key === "+" || key === "=") this.zoomBy(ZOOM_STEP);
    else if (key === "-") this.zoomBy(1 / ZOOM_STEP);
    else if (key === "0") this.fit();
    else return;
    event.preventDefault();
  }
}
