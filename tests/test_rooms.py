"""The layout stays one that can be walked. `make lint` checks the directions of imports."""

import ast
import inspect
import re
from pathlib import Path

from ngramd.daemon.worker import loop
from ngramd.shm.client import async_step as async_steps
from ngramd.shm.client import calls, client, drafts
from tests.support.processes import ROOT

PACKAGES = ("cli", "daemon", "integration", "shm")
FILE_NAME = re.compile(r"`([\w/]+\.py)`")


def test_each_folder_says_in_one_line_what_it_holds():
    folders = {path.parent for name in PACKAGES for path in (ROOT / name).rglob("*.py")}
    assert len(folders) > len(PACKAGES)
    for folder in folders:
        description = ast.get_docstring(ast.parse((folder / "__init__.py").read_text()))
        assert len(description.splitlines()) == 1, folder


def functions_reached_from(function, found):
    found.add(function)
    for name in function.__code__.co_names:
        callee = function.__globals__.get(name)
        is_ours = inspect.isfunction(callee) and callee.__module__.startswith("ngramd.")
        if is_ours and callee not in found:
            functions_reached_from(callee, found)
    return found


def test_the_page_that_follows_a_step_names_the_at_most_twelve_files_that_it_crosses():
    """`shm/native` is the language that they are written in. The rest is listed as around it."""
    found = set()
    for entry in client.Client.propose, calls.propose, drafts._unpack, async_steps.run_async_step:
        functions_reached_from(entry, found)
    functions_reached_from(loop._serve_forever, found)
    modules = {function.__module__.removeprefix("ngramd.") for function in found}
    crossed = {
        f"{module.replace('.', '/')}.py"
        for module in modules
        if not module.startswith(("shm.native", "daemon.corpus"))
    } | {"daemon/drafters/dispatch.py"}
    sections = Path(ROOT, "docs/internals/step.md").read_text().split("\n## ")
    step, around = (set(FILE_NAME.findall(section)) for section in sections[:2])
    assert crossed == step | around - {"shm/client/loans.py"}  # That is reached through an object.
    assert len(step) <= 12
