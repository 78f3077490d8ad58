import pytest


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(start_daemon, folder):
    """Starts daemons with a small corpus and that state folder."""
    return lambda **more: start_daemon(
        2, **{"state_dir": str(folder), "corpus_bytes": 16 << 20} | more
    )
