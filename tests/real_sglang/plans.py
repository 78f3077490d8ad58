"""Let a test dictate the widths of a running engine's steps, and see those that each rank ran."""

import functools
import itertools
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

FOLDER_VARIABLE = "RIG_PLANS"
# A plan is a width and the length of the rest that follows. Plans repeat in a cycle.
GOVERNED = []
FIXED = [[7, 0]]
CHANGING = [[7, 0], [0, 0], [32, 0], [1, 2], [3, 0], [15, 1]]


def dictate(plans):
    """Call this while the engine is idle. It also empties the record of widths."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    (folder / "plans").write_text(json.dumps([os.urandom(8).hex(), plans]))
    for path in folder.glob("rank *"):
        path.unlink()


def read_widths():
    """Return a list for each rank."""
    paths = sorted(Path(os.environ[FOLDER_VARIABLE]).glob("rank *"))
    return [list(map(int, path.read_text().split())) for path in paths]


def record_width(rank, width):
    with Path(os.environ[FOLDER_VARIABLE], f"rank {rank}").open("a") as record:
        print(width, file=record)


def obey():
    """Put the dictated plans in the place of the governor's. Only rank 0 has a client."""
    module = sys.modules.get("ngramd.shm.client.engine_client")
    if not module or hasattr(module.EngineClient, "cycle"):
        return
    kind, path = module.EngineClient, Path(os.environ[FOLDER_VARIABLE], "plans")
    describe_step, governors_plan = kind.describe_step, kind.plan.fget

    def read_plans(client, *step):
        name, plans = json.loads(path.read_text())
        if name != client.cycle_name:
            client.cycle_name, client.cycle = name, plans and itertools.cycle(plans)
            client._state.owner.governor.is_on = not plans
        describe_step(client, *step)

    def next_plan(client):
        if not client.cycle:
            return governors_plan(client)
        width, rest_steps = next(client.cycle)
        return SimpleNamespace(width=width, rest_steps=rest_steps)

    kind.cycle = kind.cycle_name = None
    kind.describe_step, kind.plan = read_plans, property(next_plan)


@functools.cache
def obey_beside_head():
    """Do as `obey`, for a hybrid. It has no rests of its own."""
    from ngramd.integration.core.merging import HybridStepRing

    path, governors_width = Path(os.environ[FOLDER_VARIABLE], "plans"), HybridStepRing.read_width
    cycles = {}

    def read_width(steps):
        name, plans = json.loads(path.read_text())
        if not plans:
            return governors_width(steps)
        steps._client._state.owner.governor.rest_steps = 0
        return next(cycles.setdefault(name, itertools.cycle(plans)))[0]

    HybridStepRing.read_width = read_width
