import pytest


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(start_daemon, folder):
    """Return a function that starts a daemon with a small corpus and a state folder."""
    defaults = {"state_dir": str(folder), "corpus_bytes": 16 << 20}
    return lambda **more: start_daemon(2, **defaults | more)
