"""llguidance, set up alike in the preparers, which check a grammar, and the workers, which follow it."""

from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_LIMITS = LLParserLimits(verbose_errors=False)  # or errors would quote the reply, and reach the log


def load_grammar_tokenizer(folder: Path, vocab_size: int) -> LLTokenizer:
    """Raises ValueError or OSError for a tokenizer that llguidance cannot read."""
    return LLTokenizer((folder / "tokenizer.json").read_text(encoding="utf-8"), n_vocab=vocab_size)


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Releases the GIL. A bad grammar gives a matcher that `is_error`."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
