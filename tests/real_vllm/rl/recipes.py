"""Read the commands in docs/rl.md, and run programs beside the frameworks that they are for."""

import json
import re
import shutil
import subprocess
import zlib

from tests.real_vllm import rig
from tests.support.processes import ROOT, run

PAGE = ROOT / "docs" / "rl.md"
# The frameworks' own lists are for CUDA. These are what they import beyond vLLM's packages.
VERL = (
    *("verl==0.9.1", "hydra-core==1.3.8", "omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3"),
    *("tensordict==0.10.0", "pyvers==0.2.3", "importlib_metadata==10.2.0", "zipp==4.1.2"),
    "codetiming==1.4.0",
)
TRL = ("trl==1.21.0", "accelerate==1.16.0")
TRL_TRAINER = (
    *TRL,
    *("datasets==5.2.0", "pyarrow==27.0.0", "xxhash==4.1.0", "multiprocess==0.70.19"),
    *("pandas==3.1.2", "python-dateutil==4.0.0", "tzdata==2026.6"),
)
_MARK = "-- the arguments follow --"


def read_command(program, *arguments):
    """Return the variables and arguments that bash gives `program` in the page's one call of it."""
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    (block,) = (one for one in blocks if re.match(rf"(\w+=\S+ )*{re.escape(program)} ", one))
    name, *words = program.split()
    stand_in = f'{name}() {{ env -0; printf "%s\\0" "{_MARK}" "$@"; }}; MODEL={rig.MODEL}\n'
    printed = run("env", "-i", "bash", "-euc", stand_in + block, "bash", *arguments).stdout
    variables, given = (part.split("\0")[:-1] for part in printed.split(f"{_MARK}\0"))
    return dict(variable.split("=", 1) for variable in variables), given[len(words) :]


def run_beside(packages, version, program, folder, **job):
    """Run a program of this folder with that vLLM and those packages, and return its result."""
    variables = rig.environment(version) | {"RAY_USAGE_STATS_ENABLED": "0"}
    variables["PYTHONPATH"] += f":{_install(packages)}"
    out = folder / "result.json"
    command = [rig.PROGRAMS / "python", "-m", f"{__package__}.{program}"]
    run(*command, json.dumps(job | {"out": str(out)}), env=variables, timeout_s=1500)
    return json.loads(out.read_text())


def _install(packages):
    """Install into a folder of their own, so that vLLM's other tests do not see them."""
    target = ROOT / "build" / "peers" / f"rl-{zlib.crc32(repr(packages).encode()):08x}"
    if not target.exists():
        scratch = target.with_suffix(".partial")
        shutil.rmtree(scratch, ignore_errors=True)
        install = [rig.PROGRAMS / "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*install, "--target", scratch, *packages], check=True)
        scratch.rename(target)
    return target
