import sys

import pytest

from tests.support.processes import run

PROGRAM = """
from numba.core import event
from ngramd.shm.client.drafts import Drafts
with event.install_recorder("numba:compile") as recorder:
    assert Drafts(bytearray(8)).tolist() == []
print("compiled" if recorder.buffer else "loaded")
"""


@pytest.mark.parametrize(("extension", "kept"), [("nbi", 0), ("nbc", 0.5)])
def test_a_truncated_cache_is_repaired(tmp_path, extension, kept):
    def start():
        return run(sys.executable, "-c", PROGRAM, env={"NUMBA_CACHE_DIR": str(tmp_path)})

    assert start().stdout == "compiled\n"
    (path,) = tmp_path.rglob(f"*.{extension}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    repairing = start()
    assert (repairing.stdout, "its cache failed" in repairing.stderr) == ("compiled\n", True)
    assert start().stdout == "loaded\n"
