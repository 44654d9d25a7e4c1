import uuid

import pytest


@pytest.fixture(scope="session", autouse=True)
def cache_away_from_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHUNTER_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(autouse=True)
def cache_of_its_own(cache_away_from_home, monkeypatch):
    """Each load of a corpus looks over the whole cache, so a shared one would slow the later tests."""
    monkeypatch.setenv("SHUNTER_CACHE_DIR", str(cache_away_from_home / uuid.uuid4().hex))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
