import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_environment(tmp_path, monkeypatch):
    """No test reads or writes the user's own library or cache, or sees the terminal's width."""
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setenv("TUNECLI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TUNECLI_LIBRARY", str(tmp_path / "library"))
