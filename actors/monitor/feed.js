// Polling the server, and keeping the recent past. Times are the server's, in seconds.

const POLL_MS = 200;
const RETRY_MS = 1000;
const PATIENCE_MS = 5000;
const KEPT_SECONDS = 20;
const MAX_SPANS = 16384;
const WATCH_SECONDS = 10; // as in timeline.py: after a longer silence, the server has stopped recording
const LAG_SECONDS = 0.35; // the timeline runs this far behind, so that what scrolls in has already arrived

export class Feed {
  /** The last answer, which outlives the server. */
  state = null;
  spans = [];
  /** Why the last poll failed, if it did. */
  failure = "";
  /** Since when `spans` has no hole. */
  since = 0;
  #clockOffset = 0;

  async run(onChange) {
    for (;;) {
      if (!document.hidden) {
        await this.#poll();
        onChange();
      }
      await new Promise((resolve) => setTimeout(resolve, this.failure ? RETRY_MS : POLL_MS));
    }
  }

  /** The time at the timeline's right edge. It moves evenly, and never passes what is known. */
  get playhead() {
    return Math.min(performance.now() / 1000 + this.#clockOffset - LAG_SECONDS, this.state.now);
  }

  async #poll() {
    // A relative address would inherit a key typed into the page's own, and `fetch` refuses those.
    const address = `${location.origin}${location.pathname}/state?seen=${this.state?.recorded ?? 0}`;
    try {
      const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
      if (response.ok) this.#take(await response.json());
      this.failure = response.ok ? "" : `The server answers with status ${response.status}.`;
    } catch {
      this.failure = "The server does not answer.";
    }
  }

  #take(state) {
    const offset = state.now - performance.now() / 1000;
    if (state.server !== this.state?.server || state.now - this.state.now >= WATCH_SECONDS) {
      this.spans = [];
      this.since = state.spans[0]?.start ?? state.now;
    }
    const drift = offset - this.#clockOffset;
    this.#clockOffset += Math.abs(drift) > 1 ? drift : drift / 20; // one slow answer must not jolt the picture
    const recent = this.spans.concat(state.spans).filter((span) => span.end > state.now - KEPT_SECONDS);
    this.spans = recent.slice(-MAX_SPANS);
    this.state = state;
  }
}
