"""Describe the public surface as facts, one string each.

To pin a release, run this on it: python -m tests.release.surface > tests/release/COMMIT.txt
"""

import dataclasses
import inspect
import json
import os
import pkgutil
import tempfile
from pathlib import Path

import click

from benchmarks.support.fleet_servers import free_port
from ngramd.cli.main import main
from ngramd.shm import Client, DraftOptions
from tests.support.processes import ROOT, ngramd, scrape, unique_name

NAMES = [
    *(f"ngramd.shm.{name}" for name in ("Client", "DaemonError", "DraftOptions", "Drafts")),
    *(f"ngramd.integration.{name}" for name in ("GroupDrafts", "GroupProposer", "VllmProposer")),
    "ngramd.shm.PrivateDaemon",
    # What a copy of examples/spec_decode.py imports.
    "ngramd.integration.vllm.flags.engine_arguments",
    "ngramd.integration.vllm.generations.UnsupportedVllmError",
    "ngramd.integration.vllm.generations.installed_generation",
]
PROTOCOLS = ("__enter__", "__exit__", "__len__")
DEMO_TRACE = ROOT / "cli" / "demo_trace.jsonl"


def python_facts():
    for name in NAMES:
        found = pkgutil.resolve_name(name)
        if not inspect.isclass(found):
            yield from _parameters(name, found)
            continue
        yield from (f"{name} is a {base.__name__}" for base in found.__mro__[:-1])
        if issubclass(found, BaseException):
            continue
        if found.__name__ not in ("Client", "Drafts"):  # Only ngramd makes those.
            yield from _parameters(name, found)
        fields = dataclasses.fields(found) if dataclasses.is_dataclass(found) else ()
        for member in {*vars(found), *(field.name for field in fields)}:
            if not member.startswith("_") or member in PROTOCOLS:
                yield f"{name}.{member}"
                if inspect.isroutine(method := getattr(found, member, None)):
                    yield from _parameters(f"{name}.{member}", method)


def _parameters(name, function):
    """A new required parameter changes the last fact, and a new optional one changes none."""
    required = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes any {parameter.kind.description} arguments"
            continue
        where = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            default = parameter.default
            if function is DraftOptions and type(default) is object:  # It fills these in.
                default = getattr(DraftOptions(), parameter.name)
            yield f"{name} takes {parameter.name} {where}, by default {default!r}"
    yield f"{name} needs ({', '.join(required)})"


def flag_facts(command=main, title="ngramd"):
    context = click.Context(command)
    for parameter in command.params:
        about = parameter.to_info_dict()
        name = f"{title} {parameter.opts[0] if isinstance(parameter, click.Option) else 'ARGUMENT'}"
        default = about["default"] if isinstance(about["default"], int | float | str) else None
        kind = parameter.type.name.removesuffix(" range")
        yield f"{name} is {kind}, by default {default or None!r}"
        yield from (f"{name} takes {choice}" for choice in about["type"].get("choices", ()))
        if parameter.envvar:
            yield f"{name} is also {parameter.envvar}"
        if about["multiple"] or about["nargs"] != 1:
            yield f"{name} can be repeated"
    yield f"{title} needs {sum(parameter.required for parameter in command.params)} argument(s)"
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from flag_facts(command.get_command(context, name), f"{title} {name}")


def output_facts():
    """The JSON keys and the metrics of a real daemon."""
    name, port = ("--name", unique_name()), free_port()
    ngramd("start", *name, "--detach", "--workers=1", "--metrics-port", port)
    try:
        ngramd("corpus", "import", DEMO_TRACE, *name, "--namespace=a")
        with Client.connect(name[1]):
            for title, arguments in (
                ("replay", [DEMO_TRACE, "--skip-bad", *name]),
                ("status", name),
                ("corpus list", name),
                ("tune", [DEMO_TRACE, "--skip-bad", "--k-max=2", "--max-requests=2"]),
            ):
                printed = ngramd(*title.split(), *arguments, "--json").stdout
                yield from _keys(f"ngramd {title} --json: ", json.loads(printed))
        for family in scrape(port):
            for sample in family.samples:
                yield f"metric {sample.name}, of a {family.type}, with labels {list(sample.labels)}"
    finally:
        ngramd("stop", *name)


def _keys(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            if key != "engine_arguments":  # Its keys are vLLM's, and depend on the advice.
                yield from _keys(f"{path}.{key}", item)
            else:
                yield f"{path}.{key}"
    elif isinstance(value, list) and value:
        for item in value:
            yield from _keys(f"{path}[]", item)
    else:
        yield path


def vllm_facts():
    """The flags that users have pasted into their vLLM commands."""
    options = [
        "",
        "-k 3 --name a --namespace b --min-confidence 0.5 --deadline-ms 2 --workers 3",
        "--drafter ngram --prompt-lookup-min 2 --prompt-lookup-max 4 --tie latest",
    ]
    for hook in (
        "v1/spec_decode/custom_class_proposer.py",
        "v1/worker/gpu/spec_decode/speculator_config.py",
    ):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "vllm", hook)).parent.mkdir(parents=True)
            path.touch()
            Path(folder, "vllm", "__init__.py").touch()
            places = os.pathsep.join([folder, os.environ.get("PYTHONPATH", folder)])
            for given in options:
                printed = ngramd("vllm-config", *given.split(), env={"PYTHONPATH": places}).stdout
                yield f"with {path.name}, ngramd vllm-config {given}: {printed.strip()}"


def all_facts():
    return {*python_facts(), *flag_facts(), *output_facts(), *vllm_facts()}


if __name__ == "__main__":
    print(*sorted(all_facts()), sep="\n")
