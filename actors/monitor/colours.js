// Each request keeps one colour, in the list and on the timeline.

const COLOURS = 6; // --prompt-0 and so on, in dashboard.css
const MAX_REMEMBERED = 4096;

const given = new Map();
let turn = 0;

/** The name of a CSS variable. */
export function colourOf(id) {
  if (!given.has(id)) {
    if (given.size >= MAX_REMEMBERED) given.delete(given.keys().next().value);
    given.set(id, `--prompt-${turn++ % COLOURS}`);
  }
  return given.get(id);
}
