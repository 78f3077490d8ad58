"""These helpers run inside each rank."""

import datetime
import os

import torch
import torch.distributed as dist

HANG = datetime.timedelta(seconds=120)


def join_group(device="cpu"):
    """Join the default group. With "cuda", use NCCL and a GPU for each rank."""
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    meeting = {}
    if path := os.environ.get("RENDEZVOUS_FILE"):  # From tests/support/launcher.py.
        rank, count = (int(os.environ[variable]) for variable in ("RANK", "WORLD_SIZE"))
        meeting = {"init_method": f"file://{path}", "rank": rank, "world_size": count}
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=HANG, **meeting)


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def run_scenarios(scenarios, device="cpu"):
    """Run the scenarios, and print the name of each that passed on every rank."""
    join_group(device)
    for scenario in scenarios:
        scenario()
        dist.barrier()
        if dist.get_rank() == 0:
            print(scenario.__name__, flush=True)
    dist.destroy_process_group()
