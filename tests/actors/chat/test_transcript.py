"""Stop strings and detokenising: any split of the text gives the same result."""

import random
from collections import defaultdict

import pytest

from tf_actor.actors.chat.formats.harmony import parser as harmony
from tf_actor.actors.chat.parsing.stop_strings import StopStrings
from tf_actor.actors.chat.transcript import Ending, Transcript
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.protocol.messages.from_preparer import Markup, Prepared, ReplyOptions, Vocabulary
from tf_actor.protocol.messages.generation import Generation, SampledToken, Sampling

ALPHABET = "ab é日😀\n"


def transcribe(vocabulary, tokens, min_tokens=0, **options) -> tuple[str, Ending]:
    generation = Generation("id", b"", 1, len(tokens), Sampling(min_tokens=min_tokens), b"")
    transcript = Transcript(Prepared(generation, ReplyOptions(**options)), vocabulary)
    text = ""
    for token in tokens:
        step = transcript.add(SampledToken(token, 0.0))
        text += step.text
        if step.ending:
            return text, step.ending
    raise AssertionError("the last token must end the reply")


def cut_at_first_stop(text: str, stops) -> tuple[str, Ending]:
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matches, key=len)
            return text[: end - len(stop)], Ending("stop", stop)
    return text, Ending("length")


def test_any_split_of_the_bytes_gives_the_same_reply():
    rng = random.Random(0)
    for _ in range(3000):
        alphabet = rng.sample(ALPHABET, 3)
        text = "".join(rng.choices(alphabet, k=rng.randint(1, 30)))
        stops = tuple("".join(rng.choices(alphabet, k=rng.randint(1, 5))) for _ in range(rng.randint(0, 3)))
        data = text.encode()
        cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randint(0, 40)))
        pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        result = transcribe(Vocabulary(pieces, frozenset()), range(len(pieces)), stop_strings=stops)
        assert result == cut_at_first_stop(text, stops)


def test_only_the_start_of_a_stop_string_is_held():
    stops = StopStrings(["END"])
    assert [stops.feed(text)[0] for text in ("a E", "N", "ough", "E")] == ["a ", "", "ENough", ""]
    assert stops.flush() == "E"


def test_stop_strings_wait_for_min_tokens():
    vocabulary = Vocabulary([b"a", b"."], frozenset())
    result = transcribe(vocabulary, [1, 1, 0, 1, 0], min_tokens=3, stop_strings=(".",))
    assert result == ("..a", Ending("stop", "."))


THINKS = Markup("optional")
SPECIAL = ("<|im_start|>", "<|pad|>", "[THINK]", "[/THINK]", *harmony.MARKERS)


def divide(pieces, *stops, markup=THINKS, min_tokens=0, **options):
    """The reasoning, the content and the stop string that ended the reply. Each piece is a token."""
    special = frozenset(token for token, piece in enumerate(pieces) if piece in SPECIAL)
    generation = Generation("id", b"", 1, len(pieces), Sampling(min_tokens=min_tokens), b"")
    prepared = Prepared(generation, ReplyOptions(stop_strings=stops, markup=markup, **options))
    transcript, texts = (
        Transcript(prepared, Vocabulary([*map(str.encode, pieces)], special)),
        defaultdict(str),
    )
    for token in range(len(pieces)):
        step = transcript.add(SampledToken(token, 0.0))
        for part in step.parts:
            texts[part.kind] += part.text
        if step.ending:
            break
    return texts["reasoning"], texts["content"], step.ending.stop_string


@pytest.mark.parametrize(
    ("markup", "opening", "closing"),
    [
        (THINKS, "\n<think>\n", "\n</think>\n\n"),
        (Markup("open"), "", "</think>"),
        (Markup("open", "dsml_v4"), "", "\n</think>\n\n"),
    ],
)
def test_stop_strings_see_only_the_answer_however_it_is_split(markup, opening, closing):
    rng = random.Random(0)
    for _ in range(300):
        thought, answer = ("a" + "".join(rng.choices("ab\n", k=8)) + "b" for _ in range(2))
        stops = ["".join(rng.choices("ab\n>", k=rng.randint(1, 3))) for _ in range(2)]
        text = opening + thought + closing + answer
        cuts = sorted(rng.choices(range(len(text)), k=rng.randint(0, 30)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        content, ending = cut_at_first_stop(answer, stops)
        assert divide(pieces, *stops, markup=markup) == (thought, content, ending.stop_string)


def test_stop_strings_pass_over_thoughts_between_special_tokens():
    ministral = Markup("optional", thought_markers=("[THINK]", "[/THINK]"))
    assert divide(["[THINK]", "a.", "[/THINK]", "b.c"], ".", markup=ministral) == ("a.", "b", ".")
    thought = ["<|channel|>", "analysis", "<|message|>", "a.", "<|end|>", "<|start|>", "assistant"]
    reply, markup = [*thought, "<|channel|>", "final", "<|message|>", "b.c"], Markup(format="harmony")
    assert divide(reply, ".", "<|end|>", markup=markup) == ("a.", "b", ".")
    assert divide([*reply, "<|end|>", "d"], "<|end|>", markup=markup) == ("a.", "b.c", "<|end|>")


def test_whitespace_that_opens_no_thought_is_the_answers():
    assert divide(["\n", "a"], "\n") == ("", "", "\n")
    assert divide(["\n", "a", "\n", "b"], "\n", min_tokens=2) == ("", "\na", "\n")


@pytest.mark.parametrize("skip_special_tokens", [True, False])
@pytest.mark.parametrize("stop", ["<|im_start|>", "\n<|im_start|>", "<|im_start|>user"])
def test_a_stop_string_may_name_a_special_token(stop, skip_special_tokens):
    result = divide(["a", "\n", "<|im_start|>", "user", "b"], stop, skip_special_tokens=skip_special_tokens)
    assert result == ("", "a" if stop[0] == "\n" else "a\n", stop)


def test_a_special_token_that_stops_nothing_stays_hidden():
    assert divide(["a", "<|im_start|>", "us", "<|im_", "start|>"], "<|im_start|>user") == (
        "",
        "aus<|im_start|>",
        None,
    )
    assert divide(["a", "<|pad|>", "b"], "pad") == ("", "ab", None)
    assert divide(["a", "<|pad|>", "b"], "<|pad|>", min_tokens=3) == ("", "ab", None)


@pytest.mark.parametrize("stop", ["<|im_start|>", "</think>"])
def test_a_stop_string_that_is_one_control_token_ends_a_thought_too(stop):
    assert divide(["<think>", "a", stop, "b"], stop) == ("a", "", stop)


def test_a_spelled_end_of_turn_ends_a_thought_too_and_is_no_stop_string():
    assert divide(["<think>", "a<e", "nd>", "b"], turn_ends=("<end>",)) == ("a", "", None)
    assert divide(["a<e", "nd>", "b"], turn_ends=("<end>",)) == ("", "a", None)
    assert divide(["a<e", "n"], turn_ends=("<end>",)) == ("", "a<en", None)


def test_a_character_cut_short_by_the_end_is_dropped():
    assert transcribe(Vocabulary([b"a", "😀".encode()[:2]], frozenset()), [0, 1])[0] == "a"


def test_byte_level_tokens_decode_as_the_reference_does(preparer, reference):
    rng = random.Random(0)
    vocabulary = preparer.vocabulary()
    for _ in range(300):
        tokens = rng.choices(range(len(reference)), k=20)
        tokens += reference.encode("".join(rng.choices(ALPHABET, k=9)) + ".")
        assert transcribe(vocabulary, tokens)[0] == reference.decode(tokens, skip_special_tokens=True)
    assert transcribe(vocabulary, [1, 49_159])[0] == ""
    assert transcribe(vocabulary, [1, 49_159], skip_special_tokens=False)[0] == "<|im_start|>"


@pytest.mark.parametrize("text", [" a b", "日本 😀 ab\n"])
def test_byte_fallback_tokens_decode(tiny, text):
    from tokenizers import Tokenizer

    served = tiny()
    tokens = Tokenizer.from_file(f"{served.folder}/tokenizer.json").encode(text).ids
    assert transcribe(Preparer(served).vocabulary(), tokens)[0] == text
