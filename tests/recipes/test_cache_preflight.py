"""Preflight's checks of the cache's tiers."""

import pytest

from tf_actor.protocol.settings import CacheSettings, SchedulerSettings, Settings
from tf_actor.recipes.setup.preflight.cache import check_cache


@pytest.mark.parametrize(
    ("settings", "level", "text"),
    [
        ({"cache_dir": "new/cache"}, "ok", "can hold the cache"),
        ({"cache_dir": "file/cache"}, "problem", "cannot write in"),
        ({"cache_dir": "~nobody-at-all/cache"}, "problem", "no such home folder"),
        ({"cache_dir": "cache", "cache_dir_gib": 1 << 20}, "warning", "more than its disk"),
        ({"cache_dir_gib": 1}, "problem", "Name that with --cache-dir"),
        ({"cache_host_gib": 2}, "problem", "more than the 1.0 GiB that are free"),
    ],
)
def test_each_finding_names_its_cause(tmp_path, monkeypatch, settings, level, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (finding,) = check_cache(Settings(cache=CacheSettings(**settings)), free_memory=2**30)
    assert finding.level == level and text in finding.text


def test_tiers_without_the_prefix_cache_get_a_warning():
    settings = Settings(
        scheduler=SchedulerSettings(prefix_cache=False), cache=CacheSettings(cache_host_gib=1)
    )
    assert [finding.level for finding in check_cache(settings, free_memory=2**31)] == ["warning"]
