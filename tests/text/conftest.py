import pytest


@pytest.fixture(autouse=True)
def own_token_cache(tmp_path, monkeypatch):
    """The rest of the cache stays, since it holds the built C++."""
    monkeypatch.setattr("ipu_core.data.texts.store.cache_dir", lambda: tmp_path / "cache")
