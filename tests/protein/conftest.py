import pytest


@pytest.fixture(autouse=True)
def cache_home(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_TRAINER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
