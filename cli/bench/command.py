"""The options of `tf-actor bench`. The benchmarks themselves are imported only when they run."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from tf_actor.cli.bench.options import (
    DEFAULT_URL,
    URL_HELP,
    add_common_options,
    add_number,
    count,
    output_file,
)
from tf_actor.cli.bench.trace.options import TRACE_HELP, add_scaling_options
from tf_actor.cli.flags import Commands, add_command

PLOT_SUFFIXES = (".png", ".svg")


def register(commands: Commands) -> None:
    bench = add_command(commands, "bench", "measure any OpenAI-compatible server")
    benchmarks = bench.add_subparsers(dest="benchmark", required=True, metavar="BENCHMARK")
    _add_speed_options(add_command(benchmarks, "speed", "prefill and decode tokens per second"))
    _add_stall_options(add_command(benchmarks, "stall", "what a long prompt does to live streams"))
    _add_trace_options(add_command(benchmarks, "trace", "replay recorded or mixed traffic"))


def _add_server_and_peer(parser: argparse.ArgumentParser, when: str) -> None:
    add = parser.add_argument
    add("--url", default=DEFAULT_URL, help=URL_HELP)
    add_common_options(parser)
    add("--peer", metavar="URL", help=f"a second server, measured {when} the first")
    add("--peer-model", metavar="MODEL", help="the peer's model (default: the first that it lists)")
    add("--peer-api-key", metavar="KEY", help="the peer's bearer token (default: none)")


def _add_speed_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_speed)
    _add_server_and_peer(parser, "in alternation with")
    add_number(parser, "--repeat", 3, "runs to take the median of")
    add_number(parser, "--prefill-tokens", [512, 4096], "prompt lengths")
    add_number(parser, "--streams", [1, 8], "numbers of streams that decode at once")
    add_number(parser, "--decode-tokens", 128, "tokens that each stream generates")
    add_number(parser, "--context-tokens", 32, "the prompt that each stream starts from")


def _add_stall_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_stall)
    add = parser.add_argument
    add(
        "--url",
        type=_labelled_url,
        action="append",
        metavar="[LABEL=]URL",
        help=f"{URL_HELP}; repeat it to compare servers",
    )
    add_common_options(parser)
    add_number(parser, "--streams", 3, "live streams")
    add_number(parser, "--prompt-tokens", 6000, "the long prompt's length")
    add_number(parser, "--long-prompts", 1, "long prompts sent at once")
    add("--stream-tokens", type=count, metavar="N", help="a stream's max_tokens (default: the whole context)")
    add_number(parser, "--short-delay", 2.0, "the time from the long prompt to the short one")
    add_number(parser, "--settle", 2.0, "how long streams are watched to establish their pace")
    add("--skip-alone", action="store_true", help="do not time the long prompt alone")
    add("--skip-cancel", action="store_true", help="do not time a hang-up")
    add("--plot", type=_plot_file, metavar="FILE", help="draw the token arrivals, as PNG or SVG")


def _add_trace_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_trace)
    add = parser.add_argument
    add("trace", nargs="+", metavar="FILE", help=TRACE_HELP)
    _add_server_and_peer(parser, "after")
    add("--seed", type=int, default=0, metavar="N", help="chooses the conversations (default: 0)")
    add_scaling_options(parser, duration=60)


def _labelled_url(text: str) -> tuple[str | None, str]:
    # Split before the scheme, since a label such as "gap=50" may hold the sign too.
    label, _, scheme = text.partition("://")[0].rpartition("=")
    return (label, text[len(label) + 1 :]) if label and scheme else (None, text)


def _plot_file(text: str) -> Path:
    if not text.lower().endswith(PLOT_SUFFIXES):
        raise argparse.ArgumentTypeError(f"must end in {' or '.join(PLOT_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError(
            "needs matplotlib, which the `plot` extra has: pip install matplotlib"
        )
    return output_file(text)


def _run_speed(args: argparse.Namespace) -> int:
    from tf_actor.cli.bench import speed

    return speed.main(args)


def _run_stall(args: argparse.Namespace) -> int:
    from tf_actor.cli.bench import stall

    return stall.main(args)


def _run_trace(args: argparse.Namespace) -> int:
    from tf_actor.cli.bench.trace import live

    return live.main(args)
