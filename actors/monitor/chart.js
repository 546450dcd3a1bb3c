// The timeline: three lanes over one axis of time, drawn on a canvas.

import { colourOf } from "./colours.js";
import { time } from "./format.js";

const LEFT = 72;
const RIGHT = 18;
const TICK_SECONDS = [0.5, 1, 2.5, 5, 15];
const MIN_TICK_PIXELS = 70;
const HEADROOM = 1.25; // above the bound, or above the longest gap
const MAX_GAP_SCALE = 4; // in bounds: a longer gap is drawn at the top, so that the others stay readable

/**
 * One frame. A scene has the `spans` between `end - seconds` and `end`, the `bound` and the `layers`.
 */
export class Chart {
  constructor(canvas, scene) {
    const { clientWidth: width, clientHeight: height } = canvas;
    const pixels = [width, height].map((size) => Math.round(size * devicePixelRatio));
    if (canvas.width !== pixels[0] || canvas.height !== pixels[1]) [canvas.width, canvas.height] = pixels;
    this.scene = scene;
    this.size = [width, height];
    this.right = width - RIGHT;
    this.slices = { top: 12, bottom: Math.round(height * 0.52) };
    this.rounds = { top: this.slices.bottom + 12, bottom: this.slices.bottom + 34 };
    this.gaps = { top: this.rounds.bottom + 16, bottom: height - 34 };
    const longest = scene.spans.reduce((most, span) => Math.max(most, span.gap ?? 0), scene.bound);
    this.gapScale = Math.min(longest, scene.bound * MAX_GAP_SCALE) * HEADROOM;
    this.pen = canvas.getContext("2d");
    this.style = getComputedStyle(canvas);
    this.colours = new Map();
  }

  x(seconds) {
    return this.right - ((this.scene.end - seconds) / this.scene.seconds) * (this.right - LEFT);
  }

  layerY(layer) {
    return this.slices.bottom - (layer / (this.scene.layers || 1)) * (this.slices.bottom - this.slices.top);
  }

  gapY(gap) {
    return this.gaps.bottom - Math.min(1, gap / this.gapScale) * (this.gaps.bottom - this.gaps.top);
  }

  /** The span under a pointer, if any. */
  spanAt(x) {
    return x < LEFT ? undefined : this.scene.spans.find((span) => this.x(span.start) <= x && x <= this.x(span.end) + 1);
  }

  draw(pointedAt) {
    const { pen } = this;
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, ...this.size);
    pen.font = `11px ${this.style.fontFamily}`;
    pen.textBaseline = "middle";
    this.#drawTimeAxis();
    this.#drawLanes();
    pen.save();
    pen.beginPath();
    pen.rect(LEFT, 0, this.right - LEFT, this.size[1]);
    pen.clip();
    if (pointedAt) this.#block(pointedAt, this.slices.top, this.gaps.bottom, "--text", 0.14);
    for (const span of this.scene.spans) {
      if (span.parts) this.#drawSlice(span);
      if (!span.parts || span.riders) this.#drawRound(span);
      if (span.gap) this.#drawGap(span);
    }
    pen.restore();
    if (this.scene.bound) this.#drawBound();
  }

  #drawTimeAxis() {
    const { end, seconds } = this.scene;
    const step = TICK_SECONDS.find((tick) => this.right - this.x(end - tick) >= MIN_TICK_PIXELS) ?? seconds;
    for (let ago = 0; ago <= seconds; ago += step) {
      const x = Math.round(this.x(end - ago));
      this.#fill("--line", 0.6).fillRect(x, this.slices.top, 1, this.gaps.bottom - this.slices.top);
      this.#label(ago ? `−${ago} s` : "now", x, this.gaps.bottom + 16, ago ? "center" : "right");
    }
  }

  #drawLanes() {
    const { layers } = this.scene;
    for (const layer of new Set([0, Math.round(layers / 2), layers])) this.#rule(`layer ${layer}`, this.layerY(layer));
    this.#label("decode", LEFT - 10, (this.rounds.top + this.rounds.bottom) / 2, "right");
    this.#rule("gap 0", this.gaps.bottom);
  }

  /** Requests that share a slice share its width, by their rows. Those that are not listed are grey. */
  #drawSlice(span) {
    const top = this.layerY(span.end_layer);
    const bottom = Math.max(this.layerY(span.first_layer), top + 2);
    const pieces = span.parts.map((part) => [part.count, colourOf(part.id)]);
    const unlisted = pieces.reduce((rows, [count]) => rows - count, span.rows);
    if (unlisted) pieces.push([unlisted, "--muted"]);
    let start = span.start;
    for (const [count, colour] of pieces) {
      const piece = { start, end: (start += (count * (span.end - span.start)) / span.rows) };
      this.#block(piece, bottom, this.slices.bottom, colour, 0.11);
      this.#block(piece, top, bottom, colour, 1);
    }
  }

  #drawRound(span) {
    this.#block(span, this.rounds.top, this.rounds.bottom, "--decode", 0.9);
  }

  #drawGap(span) {
    const colour = span.missed ? "--miss" : "--decode";
    const [x, y] = [this.x(span.end), this.gapY(span.gap)];
    this.#fill(colour, span.missed ? 0.7 : 0.25).fillRect(x - 0.5, y, 1, this.gaps.bottom - y);
    this.pen.beginPath();
    this.pen.arc(x, y, span.missed ? 3 : 2, 0, 2 * Math.PI);
    this.#fill(colour).fill();
  }

  #drawBound() {
    const y = Math.round(this.gapY(this.scene.bound));
    this.#fill("--miss", 0.8);
    for (let x = LEFT; x < this.right - 4; x += 9) this.pen.fillRect(x, y, 5, 1);
    this.#label("bound", LEFT - 10, y - 13, "right", "--miss");
    this.#label(time(this.scene.bound), LEFT - 10, y, "right", "--miss");
  }

  /** Neighbours are set apart by a hairline, where they are wide enough to spare it. */
  #block({ start, end }, top, bottom, colour, opacity) {
    const width = this.x(end) - this.x(start);
    this.#fill(colour, opacity).fillRect(this.x(start), top, width > 2.5 ? width - 0.75 : width, bottom - top);
  }

  #rule(text, y) {
    this.#fill("--line").fillRect(LEFT, Math.round(y), this.right - LEFT, 1);
    this.#label(text, LEFT - 10, y, "right");
  }

  #label(text, x, y, align, colour = "--muted") {
    this.pen.textAlign = align;
    this.#fill(colour).fillText(text, x, y);
  }

  #fill(variable, opacity = 1) {
    if (!this.colours.has(variable)) this.colours.set(variable, this.style.getPropertyValue(variable));
    this.pen.fillStyle = this.colours.get(variable);
    this.pen.globalAlpha = opacity;
    return this.pen;
  }
}
