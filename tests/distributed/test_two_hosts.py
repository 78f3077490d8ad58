"""A group that spans hosts needs the daemon on rank 0's host alone."""

import sys
from concurrent.futures import ThreadPoolExecutor

from tests.distributed.hosts import ADDRESSES, INTERFACE, two_hosts
from tests.support.processes import IN_DEV_SHM, run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
ENVIRONMENT = IN_DEV_SHM | {"VLLM_TEST_SAME_HOST": "0", "GLOO_SOCKET_IFNAME": INTERFACE}


def test_ranks_on_a_host_with_no_daemon_hold_the_oracles_drafts():
    def run_node(node, host):
        flags = [f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"]
        command = [*host, *TORCHRUN, *flags, "-m", "tests.distributed.test_ngram"]
        return run(*command, env=ENVIRONMENT, check=False)

    with ThreadPoolExecutor() as pool, two_hosts() as hosts:
        nodes = list(pool.map(run_node, range(len(hosts)), hosts))
        assert [node.returncode for node in nodes] == [0, 0], [node.stderr for node in nodes]
        assert "successfully passed! (4 ranks" in nodes[0].stdout
        assert [run(*host, "ls", "/dev/shm").stdout for host in hosts] == ["", ""]
