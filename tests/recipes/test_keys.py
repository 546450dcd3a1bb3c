import base64
import os
import random

import pytest

from tf_actor.cli.flags import read_settings
from tf_actor.cli.main import build_parser, main
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.keys import attributes_of
from tf_actor.protocol.system.text_files import MAX_BYTES
from tf_actor.recipes.loading import shipped_recipes
from tf_actor.recipes.setup.keys import read_keys
from tf_actor.recipes.setup.preflight.access import check_access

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


def test_the_file_or_a_flag_lets_a_keys_priority_count(key_file):
    path = key_file(f"ana {KEY}a priority\nbo {KEY}b operator\ncy {KEY}c\n")
    keys = keys_of("--api-key", "x", "--api-key-file", path, "--priority-keys", "key-1,bo")
    assert [name for name, key in keys.items() if attributes_of(key).priority] == ["key-1", "ana", "bo"]
    assert [name for name, key in keys.items() if attributes_of(key).operator] == ["bo"]
    with pytest.raises(OperatorError, match="takes the names") as refusal:
        keys_of("--api-key", KEY, "--priority-keys", KEY)
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_adds_keys_and_may_name_them(key_file, encoding):
    path = key_file(f"ana  k1\r\n\r\n# équipe\0\r\n {KEY} \r\nbo\tk3".encode(encoding))
    keys = keys_of("--api-key", "k0", "--api-key", "k3", "--api-key-file", path)
    assert keys == {"key-1": "k0", "bo": "k3", "ana": "k1", "key-4": KEY}


def test_files_of_the_first_release_read_as_before(key_file):
    named = {
        "ana": "3f" * 32,
        "bo.b@example.com": "a#b=c",
        "continuous-integration": "k1",
        "service-account-01": "some-words-as-a-key",
        "0b9f6c1e-52a7-4d10-8c3e-7d41f09a2b65": "sk-" + "aB3" * 16,
        "ci-runner-2025-01-15": "sk-local",
        "operator": "cGFkZGVk==",
    }
    lone = [KEY, "kq" * 16, "QUJDREVGR0hJSktMTU5PUA=="]
    lines = [*(f"{name} {key}" for name, key in named.items()), *lone]
    keys = keys_of("--api-key-file", key_file("\n".join(lines)))
    assert keys == named | dict(zip(["key-8", "key-9", "key-10"], lone, strict=True))
    assert not any(attributes_of(key).operator for key in keys.values())
    words = "correct-horse-battery-staple"
    assert keys_of("--api-key-file", key_file(words)) == {"key-1": words}


def test_generated_keys_are_not_taken_for_names(key_file):
    draw = random.Random(0)
    lone = [base64.urlsafe_b64encode(draw.randbytes(16)).decode().rstrip("=") for _ in range(500)]
    lone += [f"sk-{key}" for key in lone]
    keys = keys_of("--api-key-file", key_file("\n".join([f"ana {KEY}", *lone])))
    assert list(keys.values()) == [KEY, *lone]


def test_a_trailing_comment_is_a_comment(key_file):
    path = key_file(f"{KEY} #bob\nana {KEY}2 # operator, until May\n#cy {KEY}3")
    keys = keys_of("--api-key-file", path)
    assert keys == {"key-1": KEY, "ana": f"{KEY}2"} and not attributes_of(keys["ana"]).operator


def test_attributes_follow_a_named_key_wherever_else_it_is_given(key_file):
    path = key_file(f"ana {KEY} operator # on call\n{KEY}\nbo k2 operator=false\ncy k3 Operator=true")
    keys = keys_of("--api-key", KEY, "--api-key", "k0", "--api-key-file", path)
    operators = {name: attributes_of(key).operator for name, key in keys.items()}
    assert operators == {"ana": True, "key-2": False, "bo": False, "cy": True}


def test_keys_that_went_missing_from_the_variable_do_not_open_the_server(variables):
    variables("TF_ACTOR_API_KEY", ",")
    with pytest.raises(OperatorError, match=r"^TF_ACTOR_API_KEY cannot be"):
        settings_of()


def test_a_second_key_after_one_flag_is_refused_and_not_shown(capsys):
    with pytest.raises(SystemExit):
        settings_of("--api-key", "first", KEY)
    error = capsys.readouterr().err
    assert "Repeat the flag" in error and KEY not in error


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("# none yet\n", "holds no API key"),
        (f"bo {KEY}\nana ", "line 2: its one word may be a name"),
        (f"ana #{KEY}", "line 1: its one word may be a name"),
        ("alexander.hamilton@example.com", "line 1: its one word may be a name"),
        (f"bo {KEY}\ncontinuous-integration", "line 2: its one word may be a name"),
        (f"bo {KEY}\nbuild-server-eu1-02", "line 2: its one word may be a name"),
        (f"bo {KEY}\nAlexander.Hamilton_CI", "line 2: its one word may be a name"),
        (f"bo {KEY}\nOpenWebUI-production", "line 2: its one word may be a name"),
        (f"bo {KEY}\nMLTeam-vLLM-runner", "line 2: its one word may be a name"),
        (f"bo {KEY}\nRonald.McDonald-laptop", "line 2: its one word may be a name"),
        (f"bo {KEY}\nalexanderhamilton", "line 2: its one word may be a name"),
        (f"bo {KEY}\nAlexanderHamilton2", "line 2: its one word may be a name"),
        ("ana operator", "line 1: an attribute stands in the key's place"),
        (f"{KEY} operator=true", "line 1: an attribute stands in the key's place"),
        (f"{KEY} bob", "line 1: the key seems to come before the name"),
        (f"Name Key\nana {KEY}", "line 1: a heading or a placeholder"),
        ("ana ${ANA_KEY}", "line 1: a heading or a placeholder"),
        (f"\nAna Lopez {KEY}", "line 2: expected KEY or NAME KEY"),
        (f"ana k1 operator={KEY}", "line 1: an attribute has a wrong value"),
        (f"ana {KEY} operator operator=false", "line 1: expected KEY or NAME KEY"),
        (f"ana: {KEY}", "line 1: expected KEY or NAME KEY"),
        (f"{KEY},{KEY}", "no space or comma"),
        (KEY.encode() + b"\xff", "visible ASCII"),
        (f"ana {KEY}\n".encode("utf-16-le"), "Save it as UTF-8"),
        (f"ana {KEY}\n".encode("utf-16-be"), "Save it as UTF-8"),
        (f"ana {KEY}\nana {KEY}2", "two keys are called ana"),
        (f"ana {KEY}\nbo {KEY}", "gives ana and bo the same key"),
        pytest.param("\n".join(f"{KEY}{n}" for n in range(1025)), "the limit is 1,024", id="many"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than", id="huge"),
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
