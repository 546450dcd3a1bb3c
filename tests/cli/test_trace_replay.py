import json
import random

import pytest

from tests.benchmarks import snapshots
from tests.cli.mock_server import MockServer, tf_actor
from tests.cli.traces import CHAT, FAMILY, chat_line, step, write_agent, write_chat
from tf_actor.actors.simulator.replay import simulate_replay
from tf_actor.actors.simulator.traffic import Conversation, Served
from tf_actor.cli.bench.trace.mixed import mixed_load
from tf_actor.cli.bench.trace.reading import read_traces
from tf_actor.cli.bench.trace.report import ratios, summarise
from tf_actor.cli.bench.trace.scaling import Pace, fit
from tf_actor.cli.main import build_parser, main
from tf_actor.cli.simulate import TWO_SPARKS
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.settings import SchedulerSettings
from tf_actor.workers.selftest.checkpoints.families import write_family

PACE = Pace(per_token=0.001, per_token_squared=0, per_output_token=0.01)


@pytest.fixture
def crowd(tmp_path):
    """A hundred conversations of two turns, over 1,000 s. Each takes 4 s at `PACE`, and the first a little more."""
    lines = [chat_line(10_000 * n, 1536, [0, 1000 + n, 2000 + n], 100) for n in range(100)]
    lines += [
        chat_line(10_000 * n + 10_000, 2512, [0, 1000 + n, 2000 + n, 3000 + n, 4000 + n], 100)
        for n in range(100)
    ]
    return write_chat(tmp_path / "crowd.jsonl", lines)


def fitted(name, *options, context=100_000):
    args = build_parser().parse_args(["bench", "trace", name, *map(str, options)])
    return fit(read_traces([name]), args, context, PACE)


def test_thinning_keeps_whole_conversations_up_to_the_load(crowd):
    kept, scaling = fitted(crowd, "--duration", 100, "--load", 0.5)
    assert (scaling.length_scale, scaling.time_scale, scaling.conversations) == (1, 0.1, 12)
    assert [each.turns[1].wait - each.turns[0].wait for each in kept] == pytest.approx([1] * 12)
    assert scaling.reusable_share == (12 * 1536 + 11 * 512) / (12 * (1536 + 2512))
    assert fitted(crowd, "--conversations", 12, "--length-scale", 1, "--time-scale", 0.1)[0] == kept
    assert fitted(crowd, "--duration", 100, "--load", 0.5, "--seed", 1)[0] != kept


def test_agents_fill_the_duration_however_little_they_think(tmp_path):
    for number in range(20):
        write_agent(tmp_path / f"{number}.json", [step(0, 64, [1], 1000), step(1, 64, [1], 1000)])
    assert fitted(str(tmp_path), "--duration", 300)[1].conversations == 11  # Each takes 20.07 s of 240.


def test_lengths_shrink_to_the_context_and_keep_what_they_share(crowd):
    whole = fitted(crowd, "--conversations", 100)[1]
    for context in random.Random(0).sample(range(100, 2600), 10):
        kept, scaling = fitted(crowd, "--conversations", 100, context=context)
        assert 0.8 * context < max(turn.tokens for each in kept for turn in each.turns) <= context
        assert scaling.reusable_share == pytest.approx(whole.reusable_share, abs=0.01)


def test_lengths_shrink_until_the_longest_prompt_takes_a_quarter_of_the_duration(crowd):
    assert 900 < fitted(crowd, "--duration", 4)[1].longest_prompt_tokens <= 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--length-scale", 50), "room for 100,000. Lower --length-scale"),
        (("--length-scale", 1e300), "at most 1,000,000"),
    ],
)
def test_a_scale_that_cannot_be_served_is_refused(crowd, options, message):
    with pytest.raises(OperatorError, match=message):
        fitted(crowd, *options)


def test_a_replay_too_large_to_hold_is_refused(crowd, capsys):
    assert main(["simulate", "--trace", crowd, "--length-scale", "1000", "--conversations", "100"]) == 1
    assert "the limits are 100,000,000" in capsys.readouterr().err


def test_the_mixed_load_follows_its_seed_and_its_agents_share_a_preamble():
    assert mixed_load(1) == mixed_load(1) != mixed_load(2)
    [preamble] = {turn.passages[0] for each in mixed_load(1) if each.kind == "agents" for turn in each.turns}
    assert len(preamble) == 1500


def test_the_figures_of_known_turns():
    reader, person = Conversation("r", "documents", []), Conversation("p", "chat", [])
    served = [
        Served(reader, 1, 8, [5, 5.5, 8], 900, 3, 0),
        Served(reader, 9, 11, [11], 50, 1, 50),
        Served(person, 2, 4, [3, 4], 50, 2, 25),
    ]
    run = summarise("server", served)
    assert run.headline == {
        "total_s": 10,
        "worst_turn_s": 7,
        "longest_gap_s": 2.5,
        "documents_first_token_s": 3,
    }
    assert (run.all.cached_share, run.all.first_token_s.p50, run.all.gap_s.p50) == (0.075, 2, 1)
    assert (run.callers["p"].turn_s.max, run.kinds["chat"].turn_cached_share.p50) == (2, 0.5)
    assert ratios(summarise("server", served[2:]), run) == {
        "total_s": 5,
        "worst_turn_s": 3.5,
        "longest_gap_s": 2.5,
    }


def test_simulated_turns_wait_for_those_before_them(tmp_path):
    conversations = read_traces([write_agent(tmp_path / "a.json", FAMILY)])
    served, _ = simulate_replay(conversations, TWO_SPARKS, SchedulerSettings(), seed=0)
    parent, child, sibling, child_again, parent_again = sorted(served, key=lambda turn: turn.sent_at)
    assert child.sent_at == sibling.sent_at == parent.ended_at
    assert child_again.sent_at == child.ended_at + 0.125
    assert parent_again.sent_at == max(child_again.ended_at, sibling.ended_at) + 0.25
    assert (parent_again.prompt_tokens, parent_again.cached_tokens, sibling.output_tokens) == (200, 128, 30)


@pytest.mark.parametrize(("option", "cached"), [("--prefix-cache", 512 + 1024), ("--no-prefix-cache", 0)])
def test_simulate_reports_the_schedulers_cache_hits(tmp_path, capsys, option, cached):
    name = write_chat(tmp_path / "a.jsonl", CHAT)
    assert main(["simulate", "--trace", name, "--time-scale", "100", option, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["simulated"] and report["server"]["all"]["cached_share"] == cached / 3300
    assert report["stats"]["drafted_tokens"] == 0


@pytest.mark.parametrize(("options", "cached"), [([], 0), (["--share-prefix-cache"], 64)])
def test_simulated_callers_share_a_cache_only_if_told_to(tmp_path, capsys, options, cached):
    for name in ("a.json", "b.json"):
        write_agent(tmp_path / name, [step(0, 70, [1]), step(30, 10, [])], "global")
    assert main(["simulate", "--trace", str(tmp_path), *options, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["server"]["all"]["cached_share"] == cached / 160


def test_simulate_prints_the_mixed_load(capsys):
    assert main(["simulate", "--trace", "mixed", "--length-scale", "0.1"]) == 0
    printed = capsys.readouterr().out
    for text in ("Documents' first token", "all agents", "person-4", "--length-scale 0.1", "not measured"):
        assert text in printed


def test_a_server_and_its_peer_get_the_same_turns_in_order(tmp_path, capsys):
    name = write_agent(tmp_path / "a.json", FAMILY)
    server, peer = MockServer(shares_prefixes=True), MockServer(round_s=0.01, mentions_cache=False)
    with server.serving() as url, peer.serving() as peer_url:
        assert tf_actor("bench", "trace", name, "--url", url, "--peer", peer_url, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    ours, theirs = (
        [each["prompt"] for each in mock.requests if each.get("user") == "a"] for mock in (server, peer)
    )

    assert len(ours) == 5 and sorted(ours) == sorted(theirs)
    assert ours[4].startswith(ours[0][:300]) and theirs[4] == ours[4]
    figures = report["server"]["all"]
    assert figures["prompt_tokens"] == pytest.approx(650, rel=0.1)
    assert figures["cached_share"] == pytest.approx(256 / 650, abs=0.05)
    assert report["peer"]["all"]["cached_share"] is None
    totals = [report[side]["headline"]["total_s"] for side in ("server", "peer")]
    assert totals[0] > 0.37 and report["ratios"]["total_s"] == totals[1] / totals[0]


def test_refused_turns_are_counted_and_give_no_ratio(capsys):
    options = ("mixed", "--time-scale", 0.001, "--conversations", 8)
    with MockServer(context=400, busy_for="reader-1").serving() as url, MockServer().serving() as peer_url:
        assert tf_actor("bench", "trace", *options, "--url", url, "--peer", peer_url) == 0
    printed = capsys.readouterr().out
    assert "server refused 3 turn(s)" in printed and "peer / server" not in printed


def agents_trace(folder, agents=4, turns=8):
    """Each turn adds ten blocks. Some rewrite the last block before them, as the published traces do."""
    for agent in range(agents):
        ids, steps = list(range(100 + 20 * agent)), []
        for turn in range(turns):
            steps.append(step(turn, 64 * len(ids) + 7 * turn, ids))
            ids = ids[: len(ids) - (turn % 3 == 1)] + [1000 * (turn + 1) + block for block in range(10)]
        write_agent(folder / f"{agent}.json", steps)
    return str(folder)


@pytest.mark.parametrize(("memory", "tiers"), [(8, "none"), (6.5, "disk")])
def test_a_hybrid_computes_little_more_than_a_plain_model_with_the_same_memory(tmp_path, memory, tiers):
    case = (
        read_traces([agents_trace(tmp_path)]),
        snapshots.HYBRIDS["27B"],
        memory * 2**30,
        snapshots.TIERS[tiers],
    )
    plain, hybrid = (snapshots.computed(*case, is_hybrid=kind) for kind in (False, True))
    assert plain < hybrid <= 1.1 * plain


def test_simulate_gives_a_named_model_its_own_kinds_of_state(tmp_path, capsys):
    name = write_agent(tmp_path / "a.json", [step(0, 640, range(10)), step(1, 640, [*range(9), 99])])
    model, cached = write_family(tmp_path / "model", "qwen3_5"), []
    for options in [], ["--model", str(model)]:
        assert main(["simulate", "--trace", name, *options, "--json"]) == 0
        cached.append(json.loads(capsys.readouterr().out)["server"]["all"]["cached_share"] * 1280)
    assert cached == [576, 512]
