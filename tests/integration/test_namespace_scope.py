"""A namespace is scoped by what a tokenizer's ids mean, and by nothing else."""

import re
import sys

import pytest

from ngramd.integration.namespaces import scope_namespace
from tests.support.processes import run

VOCABULARY = {"a": 0, "Ġb": 1, "<|end|>": 2}


def test_the_scope_never_changes_since_saved_corpora_hold_it():
    assert scope_namespace("team", VOCABULARY) == "team@1a75eaf77f0be5b5"


def test_the_order_of_the_vocabulary_does_not_count():
    backwards = dict(reversed(VOCABULARY.items()))
    assert scope_namespace("team", backwards) == scope_namespace("team", VOCABULARY)


@pytest.mark.parametrize(
    "other",
    [
        VOCABULARY | {"<|tool|>": 3},
        VOCABULARY | {"a": 1, "Ġb": 0},
        {"a": 0, "Ġc": 1, "<|end|>": 2},
        {"\udcff": 0},
        {b"\xff": 0},
    ],
)
def test_another_vocabulary_has_another_scope(other):
    assert re.fullmatch("team@[0-9a-f]{16}", scope_namespace("team", other))
    assert scope_namespace("team", other) != scope_namespace("team", VOCABULARY)


def test_it_imports_neither_torch_nor_vllm():
    program = "import sys, ngramd.integration.namespaces; print(*sys.modules)"
    assert not {"torch", "vllm"} & set(run(sys.executable, "-c", program).stdout.split())
