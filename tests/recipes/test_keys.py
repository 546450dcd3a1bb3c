import os

import pytest

from tf_actor.cli.flags import read_settings
from tf_actor.cli.main import build_parser, main
from tf_actor.protocol.errors import OperatorError
from tf_actor.recipes.keys import MAX_KEY_FILE_BYTES, read_keys
from tf_actor.recipes.loading import shipped_recipes
from tf_actor.recipes.preflight.access import check_access

KEY = "hunter2-0123456789abcdef"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TF_ACTOR_")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


@pytest.fixture
def key_file(tmp_path):
    def write(content, mode=0o600):
        path = tmp_path / "keys"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(mode)
        return path

    return write


def settings_of(*flags):
    return read_settings(build_parser().parse_args(["up", *map(str, flags)]))


def keys_of(*flags):
    return read_keys(settings_of(*flags).access)


def finding_of(*flags):
    [finding] = check_access(settings_of(*flags))
    return f"{finding.level}: {finding.text}"


def test_keys_come_from_flags_or_else_the_variable(variables):
    variables("TF_ACTOR_API_KEY", "x, y")
    assert keys_of() == {"key-1": "x", "key-2": "y"}
    assert keys_of("--api-key", "a", "--api-key", "b", "--api-key=c", "--api-key=a") == {
        "key-1": "a",
        "key-2": "b",
        "key-3": "c",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_adds_keys_and_may_name_them(key_file, encoding):
    path = key_file("ana  k1\r\n\r\n# équipe\r\n k2 \r\nbo\tk3".encode(encoding))
    keys = keys_of("--api-key", "k0", "--api-key", "k3", "--api-key-file", path)
    assert keys == {"key-1": "k0", "bo": "k3", "ana": "k1", "key-4": "k2"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("# none yet\n", "holds no API key"),
        (f"\nana {KEY} # hers", "line 2: expected KEY or NAME KEY"),
        (f"ana: {KEY}", "line 1: expected KEY or NAME KEY"),
        (f"{KEY},{KEY}", "no space or comma"),
        (KEY.encode() + b"\xff", "visible ASCII"),
        (f"ana {KEY}\nana {KEY}2", "two keys are called ana"),
        (f"ana {KEY}\nbo {KEY}", "gives ana and bo the same key"),
        pytest.param("\n".join(f"{KEY}{n}" for n in range(1025)), "the limit is 1,024", id="many"),
        pytest.param("#" * (MAX_KEY_FILE_BYTES + 1), "larger than", id="huge"),
    ],
)
def test_a_bad_file_is_a_problem_that_quotes_no_key(key_file, content, expected):
    finding = finding_of("--api-key-file", key_file(content))
    assert finding.startswith("problem") and expected in finding and KEY not in finding


def test_a_missing_file_is_named(tmp_path):
    assert f"Cannot read the API keys from {tmp_path}/none" in finding_of("--api-key-file", tmp_path / "none")


@pytest.mark.parametrize("key", ["", f"{KEY} x", f"{KEY},x", f"{KEY}\n", f"{KEY}\udce8", KEY * 50])
def test_a_bad_key_is_refused_and_not_shown(key):
    with pytest.raises(OperatorError, match=r"^--api-key cannot be what was given") as raised:
        settings_of("--api-key", key)
    assert KEY not in str(raised.value)


def test_hosts_and_origins_may_be_repeated_or_joined():
    assert settings_of("--allowed-hosts", "a,b", "--allowed-hosts", "c").access.allowed_hosts == (
        "a",
        "b",
        "c",
    )
    with pytest.raises(OperatorError, match="without ports"):
        settings_of("--allowed-hosts", "a:80")
    for origin in ("example.com", "https://example.com/chat", '["*"]'):
        with pytest.raises(OperatorError, match="each SCHEME://HOST"):
            settings_of("--allowed-origins", origin)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "llm.example.com", "0"])
def test_listening_beyond_loopback_needs_a_key_or_no_auth(host, capsys):
    assert finding_of("--host", host).startswith(f"problem: Other machines could use a server on {host}")
    assert finding_of("--host", host, "--no-auth").startswith("warning: Anyone who can reach")
    assert finding_of("--host", host, "--api-key", KEY).startswith("ok")
    assert main(["up", "--dry-run", "--host", host]) == 1
    assert "--no-auth" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [("--host", host) for host in ("127.0.0.2", "::1", "localhost")]
    + [("--recipe", name) for name in shipped_recipes()],
)
def test_loopback_and_the_shipped_recipes_need_no_key(flags):
    assert finding_of(*flags) == "ok: Only this machine can connect."


def test_preflight_warns_of_weak_arrangements(key_file):
    assert "chmod 600" in finding_of("--api-key-file", key_file(KEY, 0o644))
    assert "key-1 is short enough to guess" in finding_of("--host", "0.0.0.0", "--api-key", "abc")
    assert "--no-auth has no effect" in finding_of("--no-auth", "--api-key", KEY)
    assert "any web page" in finding_of("--allowed-origins", "*")


def test_a_dry_run_shows_no_key_in_the_settings_or_another_nodes_command(capsys):
    assert main(["up", "--dry-run", "--recipe", "spark2", "--host", "0.0.0.0", "--api-key", KEY]) == 0
    plan = capsys.readouterr().out
    assert "# api_key is set, and not shown" in plan and "worker --rank 1" in plan and KEY not in plan
