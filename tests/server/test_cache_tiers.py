"""The cache in host memory and on the disk, on the real server."""

import json
import shutil
import stat
import urllib.request
from pathlib import Path

import openai
import pytest

from tests.server.test_families import checkpoint
from tests.server.test_joining import SECRET, waiting_server
from tests.server.test_router import running_router
from tests.support.server import planted, run_command, running_server, running_worker, seeded_reply, wait_for
from tf_actor.workers.selftest.checkpoints.deepseek import SHORT_V41, write_deepseek
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama

SLOW_CACHE = Path(__file__).with_name("slow_cache")
ANA, BO = "ana-0123456789abcdef", "bo-0123456789abcdef"
SMALL = "--max-model-len", 1024, "--parallel", 2
PROMPT_TOKENS, CACHED = 700, 672


def prompt_about(topic):
    return [50 + (topic + at * at) % 200 for at in range(PROMPT_TOKENS)]


def ask(server, topic=0, key="none"):
    """Return the reply's tokens and logprobs, and how many tokens were cached."""
    with openai.OpenAI(base_url=server.url, api_key=key, max_retries=0) as client:
        reply = client.completions.create(
            model=server.model, prompt=prompt_about(topic), max_tokens=8, seed=3, logprobs=3
        )
    return reply.choices[0].model_dump(), reply.usage.prompt_tokens_details.cached_tokens


def entries(folder):
    return sorted(path for path in folder.glob("kv1-*/*/*/*") if path.name != "caller")


def stop(server):
    assert server.command("down").returncode == 0 and server.wait_until_gone() == 0


def wait_until_saved(server):
    wait_for(lambda: not any(each["saving"] for each in server.stats()["tiers"].values()), "the last writes")


def restart_workers(server):
    since = len(server.log)
    server.workers()[0].kill()
    server.wait_for_log("The workers are back", since)


def metric(server, name):
    with urllib.request.urlopen(server.url.removesuffix("v1") + "metrics") as page:
        return next(float(line.split()[-1]) for line in page if line.startswith(name.encode()))


def test_a_restart_keeps_each_keys_own_cache_and_its_bits(tiny_model, tmp_path):
    folder, keys = tmp_path / "cache", tmp_path / "keys"
    flags = "--cache-dir", folder, "--api-key-file", keys, *SMALL
    keys.write_text(f"{ANA}\n{BO}\n")
    with running_server(tiny_model, *flags) as server:
        cold, cached = ask(server, key=ANA)
        assert cached == 0
        second = server.command("up", "--model", tiny_model, "--port", 0, "--cache-dir", folder)
        assert second.returncode == 1 and "another server is using it" in second.stderr
        stop(server)
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.rglob("*")))
    stored = b"".join(
        bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in folder.rglob("*")
    )
    assert ANA.encode() not in stored

    keys.write_text(f"{BO}\n{ANA}\n")
    with running_server(tiny_model, *flags) as server:
        assert ask(server, key=BO) == (cold, 0)
        assert ask(server, key=ANA) == (cold, CACHED) == ask(server, key=ANA)
        hits = [
            metric(server, f'tf_actor_prefix_cache_tier_hits_total{{tier="{tier}"}}')
            for tier in ("device", "disk")
        ]
        assert hits == [CACHED, CACHED]

        wait_until_saved(server)
        shown = json.loads(server.command("cache", "--cache-dir", folder, "--json").stdout)
        assert sorted((each["key"], each["entries"]) for each in shown) == [("key-1", 22), ("key-2", 22)]
        assert (
            "Cleared 22 entries"
            in server.command("cache", "clear", "--cache-dir", folder, "--key", "key-2").stdout
        )
        restart_workers(server)
        assert (ask(server, key=BO), ask(server, key=ANA)) == ((cold, CACHED), (cold, 0))


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("tiers")


@pytest.fixture(scope="module")
def small_server(tiny_model, disk):
    """Its device holds one prompt."""
    flags = "--cache-dir", disk / "cache", "--kv-cache-tokens", 1024, "--max-restarts", 100, *SMALL
    environment = planted(SLOW_CACHE) | {"DISK": str(disk / "mode")}
    with running_server(tiny_model, *flags, environment=environment) as server:
        yield server


def push_out(server):
    ask(server, 198), ask(server, 199)
    wait_until_saved(server)


def saved_prompt(server, disk, topic):
    """Return its reply, and its files."""
    wait_until_saved(server)
    before = entries(disk / "cache")
    cold, _ = ask(server, topic)
    wait_until_saved(server)
    files = sorted(set(entries(disk / "cache")) - set(before), key=lambda path: -path.stat().st_mtime_ns)
    push_out(server)
    return cold, files


DAMAGE = {
    "a changed byte": lambda path, other: path.write_bytes(
        path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1])
    ),
    "a cut": lambda path, other: path.write_bytes(path.read_bytes()[:100]),
    "another version": lambda path, other: path.write_bytes(path.read_bytes().replace(b"K\x01", b"K\x02", 1)),
    "another entry": lambda path, other: shutil.copy(other, path),
    "no file": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_miss_and_is_mended(small_server, disk, damage):
    topic = 1 + list(DAMAGE).index(damage)
    cold, files = saved_prompt(small_server, disk, topic)
    DAMAGE[damage](files[10], files[11])
    assert ask(small_server, topic) == (cold, 320)
    push_out(small_server)
    assert ask(small_server, topic) == (cold, CACHED)
    assert small_server.log.count("an entry is damaged") == 1


def test_a_folder_that_has_vanished_fails_no_request(small_server, disk):
    cold, _ = saved_prompt(small_server, disk, 10)
    (disk / "cache").rename(disk / "away")
    try:
        assert ask(small_server, 10) == (cold, 0)
        wait_until_saved(small_server)
    finally:
        (disk / "away").rename(disk / "cache")
    assert small_server.log.count("Cannot write to the disk cache") == 1


@pytest.mark.thorough
def test_a_stuck_disk_delays_only_the_request_that_needs_it(small_server, disk):
    cold, _ = saved_prompt(small_server, disk, 11)
    (disk / "mode").write_text("stuck")
    try:
        with small_server.send(prompt=prompt_about(11)):
            small_server.wait_for_request(lambda request: request["restoring"])
            assert small_server.send(prompt=[50] * 40, max_tokens=30).reply()[0] == 200
        small_server.wait_until_idle()
        assert ask(small_server, 11) == (cold, 0)
    finally:
        (disk / "mode").unlink()


@pytest.mark.thorough
def test_a_kill_in_the_middle_of_a_write_loses_only_the_last_pages(small_server, disk):
    body = seeded_reply(300, prompt=prompt_about(12))
    expected = small_server.send(**body | {"cache_salt": "other"}).tokens()
    restart_workers(small_server)
    small_server.send(**body | {"max_tokens": 1}).tokens()
    wait_until_saved(small_server)
    restored = small_server.stats()["tiers"]["disk"]["restored_tokens"]
    (disk / "mode").write_text("cut")
    with small_server.send(**body) as call:
        wait_for((disk / "mode.noticed").exists, "a write to start")
        (disk / "mode").unlink()
        restart_workers(small_server)
        assert call.tokens() == expected
    assert small_server.send(**body).tokens() == expected
    wait_until_saved(small_server)
    assert small_server.stats()["tiers"]["disk"]["restored_tokens"] >= restored + CACHED
    assert not list((disk / "cache").rglob("writing-*"))


def test_host_memory_keeps_what_leaves_the_device(tiny_model):
    flags = "--cache-host-gib", 0.1, "--kv-cache-tokens", 1024, "--max-num-batched-tokens", 256, *SMALL
    with running_server(tiny_model, *flags) as server:
        cold, _ = ask(server)
        push_out(server)
        assert ask(server) == (cold, CACHED)
        assert server.stats()["tiers"]["host"]["restored_tokens"] == CACHED


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "ranks"), [("gpt_oss", 1), ("deepseek_v4", 1), ("deepseek_v41", 2)])
def test_every_kind_of_state_comes_back(tmp_path, family, ranks):
    is_pack = family == "deepseek_v41"
    model = write_deepseek(tmp_path / "pack", SHORT_V41, "exl3") if is_pack else checkpoint(tmp_path, family)
    flags = "--cache-dir", tmp_path / "cache", "--tp", ranks, "--max-gap-ms", 500, *SMALL
    with running_server(model, *flags) as server:
        cold, _ = ask(server)
        stop(server)
    with running_server(model, *flags) as server:
        assert ask(server) == (cold, CACHED)
        wait_until_saved(server)
        for path in (tmp_path / "cache").glob(
            f"kv1-*/{ranks - 1}/*/01*"
        ):  # These hold the last rank's windows.
            path.write_bytes(bytes(path.stat().st_size))
        restart_workers(server)
        assert ask(server) == (cold, 0)


@pytest.mark.thorough
def test_a_worker_that_joins_by_hand_keeps_its_own_part(tiny_model, tmp_path):
    replies = []
    for _ in range(2):
        flags = "--cache-dir", tmp_path, "--max-gap-ms", 500, *SMALL
        with (
            waiting_server(tiny_model, *flags) as (server, rank_1),
            running_worker(*rank_1, environment=SECRET),
        ):
            server.wait_until_ready()
            replies.append(ask(server))
            stop(server)
    assert replies[1] == (replies[0][0], CACHED)
    assert [len(list(tmp_path.glob(f"kv1-*/{rank}/*/00*"))) for rank in range(2)] == [22, 22]


@pytest.mark.thorough
def test_a_pool_keeps_each_of_the_routers_keys_cache(tiny_model, tmp_path):
    (tmp_path / "keys").write_text(f"{ANA}\n{BO}\n")
    (tmp_path / "pools.toml").write_text('version = 1\n[workers]\ndevice = "cpu"\nthreads = 1\n[pools.one]\n')
    cache = "--cache-dir", tmp_path / "cache"
    flags = "--recipe", tmp_path / "pools.toml", "--model", tiny_model, "--api-key-file", tmp_path / "keys"
    with running_router(*flags, *cache, *SMALL, command="up") as router:
        assert [ask(router, key=key)[1] for key in (ANA, BO)] == [0, 0]
        stop(router)
    assert "Cleared 22 entries" in run_command(tmp_path, "cache", "clear", "--key", "key-1", *cache).stdout
    with running_router(*flags, *cache, *SMALL, command="up") as router:
        assert [ask(router, key=key)[1] for key in (BO, ANA)] == [CACHED, 0]


@pytest.mark.thorough
def test_a_stop_waits_for_a_slow_disk(tiny_model, tmp_path):
    (tmp_path / "mode").write_text("stuck")
    environment = planted(SLOW_CACHE) | {"DISK": str(tmp_path / "mode")}
    with running_server(
        tiny_model, "--cache-dir", tmp_path / "cache", *SMALL, environment=environment
    ) as server:
        ask(server)
        server.process.terminate()
        wait_for(lambda: server.health() == 503, "the drain")
        assert not entries(tmp_path / "cache")
        (tmp_path / "mode").unlink()
        assert server.wait_until_gone() == 0
    assert len(entries(tmp_path / "cache")) == 22


@pytest.mark.thorough
def test_other_weights_get_no_hit_and_both_keep_to_one_limit(tmp_path):
    model, folder = write_tiny_llama(tmp_path / "model"), tmp_path / "cache"
    with running_server(model, "--cache-dir", folder, *SMALL) as server:
        ask(server)
        stop(server)
    limit = 1.5 * sum(path.stat().st_blocks * 512 for path in entries(folder))
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    with running_server(model, "--cache-dir", folder, "--cache-dir-gib", limit / 2**30, *SMALL) as server:
        assert ask(server)[1] == 0 and "entries of other weights" in server.log
        stop(server)
    assert sorted(len(list(each.glob("*/*/00*"))) for each in folder.glob("kv1-*")) == [11, 22]


def test_the_cache_command_explains_what_it_cannot_do(tmp_path):
    (tmp_path / "notes.txt").write_text("Not ours.")
    for arguments, problem in [
        ((), "Name the folder with --cache-dir"),
        (("--cache-dir", tmp_path / "absent"), "No such file"),
        (("--cache-dir", "~nobody-at-all/cache"), "no such home folder"),
        (("clear", "--cache-dir", tmp_path, "--key", "nobody"), "No entry here belongs"),
    ]:
        result = run_command(tmp_path, "cache", *arguments)
        assert result.returncode == 1 and problem in result.stderr
    assert run_command(tmp_path, "cache", "clear", "--cache-dir", tmp_path).returncode == 0
    assert (tmp_path / "notes.txt").exists()
