// What the chart shows and when it is drawn: scrolling, zooming, freezing and pointing.

import { Chart } from "./chart.js";
import { count, counted, time, write } from "./format.js";

const TIP_DISTANCE = 14;

const canvas = document.querySelector("canvas");
const tip = document.getElementById("tip");
const reducedMotion = matchMedia("(prefers-reduced-motion: reduce)");

export class Timeline {
  seconds = 5;
  #feed;
  #frozen = null;
  #pointerX = null;
  #scheduled = false;

  constructor(feed) {
    this.#feed = feed;
    const zooms = document.querySelectorAll("[data-seconds]");
    for (const zoom of zooms) {
      this.#on(zoom, "click", () => {
        this.seconds = Number(zoom.dataset.seconds);
        for (const other of zooms) other.setAttribute("aria-pressed", other === zoom);
      });
    }
    this.#on(document.getElementById("freeze"), "click", ({ target }) => {
      this.#frozen = this.#frozen ? null : this.#present();
      target.setAttribute("aria-pressed", Boolean(this.#frozen));
    });
    this.#on(canvas, "pointermove", ({ offsetX }) => (this.#pointerX = offsetX));
    this.#on(canvas, "pointerleave", () => (this.#pointerX = null));
    new ResizeObserver(() => this.redraw()).observe(canvas);
  }

  redraw() {
    if (this.#scheduled) return;
    this.#scheduled = true;
    requestAnimationFrame(() => {
      this.#scheduled = false;
      this.#draw();
    });
  }

  #on(element, event, react) {
    element.addEventListener(event, (happened) => {
      react(happened);
      this.redraw();
    });
  }

  #present() {
    const { state, spans } = this.#feed;
    if (!state?.engine) return { spans: [], end: 0, bound: 0, layers: 0 };
    const { running, bound, layers } = state.engine;
    const end = reducedMotion.matches ? state.now : this.#feed.playhead;
    return { spans: running ? [...spans, running] : spans, end, bound, layers };
  }

  #draw() {
    const { spans: known, end, bound, layers } = this.#frozen ?? this.#present();
    const coming = known.filter((span) => span.end > end - this.seconds);
    const spans = coming.filter((span) => span.start <= end);
    const chart = new Chart(canvas, { spans, end, bound, layers, seconds: this.seconds });
    const pointedAt = this.#pointerX === null ? undefined : chart.spanAt(this.#pointerX);
    chart.draw(pointedAt);
    this.#explain(pointedAt);
    const live = !this.#frozen && !this.#feed.failure;
    document.getElementById("quiet").hidden = !(live && bound && !this.#feed.state.trouble && !coming.length);
    // With nothing moving, the next poll's redraw is soon enough.
    if (live && coming.length && !reducedMotion.matches) this.redraw();
  }

  #explain(span) {
    tip.hidden = !span;
    if (!span) return;
    write(tip, describe(span).join("\n"));
    const right = this.#pointerX + TIP_DISTANCE;
    const fits = right + tip.offsetWidth < canvas.clientWidth;
    tip.style.left = `${fits ? right : Math.max(0, this.#pointerX - TIP_DISTANCE - tip.offsetWidth)}px`;
  }
}

function describe(span) {
  const took = time(span.end - span.start);
  const gap = span.gap ? [`gap ${time(span.gap)}${span.missed ? ", over the bound" : ""}`] : [];
  if (!span.parts) return [`Decode round, ${took}`, counted(span.requests, "stream"), ...gap];
  return [
    `${span.encoding ? "Image encoding" : "Prefill slice"}, ${took}`,
    ...(span.encoding ? [] : [`layers ${Math.floor(span.first_layer) + 1}–${Math.ceil(span.end_layer)}`]),
    ...(span.riders ? [`with a decode round of ${counted(span.riders, "stream")}`] : []),
    ...span.parts.map((part) => `tokens ${count(part.start + 1)}–${count(part.start + part.count)} of ${part.id}`),
    ...gap,
  ];
}
