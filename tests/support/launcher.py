"""Run a module in several ranks as `torchrun` does, but import torch once and fork them.

python -m tests.support.launcher RANKS MODULE [ARGUMENTS]
"""

import multiprocessing.connection
import os
import runpy
import sys
import tempfile

import torch.distributed  # noqa: F401


def run_rank(rank, module):
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def main(count, module):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, module)) for rank in range(count)]
    for rank in ranks:
        rank.start()
    while running := [rank for rank in ranks if rank.exitcode is None]:
        if any(rank.exitcode for rank in ranks):  # The others would wait for it.
            for rank in running:
                rank.terminate()
        multiprocessing.connection.wait([rank.sentinel for rank in running], timeout=0.1)
    return any(rank.exitcode for rank in ranks)


if __name__ == "__main__":
    count, module = sys.argv.pop(1), sys.argv.pop(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"WORLD_SIZE": count, "RENDEZVOUS_FILE": f"{folder}/ranks"}
        sys.exit(main(int(count), module))
