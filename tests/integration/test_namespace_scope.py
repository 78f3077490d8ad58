"""A namespace is scoped by what a tokenizer's ids mean and by a cache salt, and by nothing else."""

import logging
import re
import sys
from types import SimpleNamespace

import pytest

from ngramd.integration.core.engine import Engine, Model, Sampling
from ngramd.integration.core.namespaces import scope_namespace
from ngramd.integration.core.options import parse_adapter_options
from ngramd.integration.core.request_options import RequestOptions
from ngramd.shm.namespaces import stem_of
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


def choose(salt, extras=None, **options):
    model = Model(3, 64, None, "any", lambda: SimpleNamespace(get_vocab=lambda: VOCABULARY))
    engine = Engine(logging.getLogger("engine"), model, True, 64, 1, 1, None, "any")
    request_options = RequestOptions(parse_adapter_options(options, {}), engine)
    return request_options.choose(Sampling(extras or {}, (), None, salt), prompt_len=1)


def test_a_salts_scope_never_changes_since_hosts_and_engines_must_agree_on_it():
    assert choose("pepper", namespace="team").namespace == "team@cb49ea61cb1daafd"
    assert choose(None, namespace="team").namespace == scope_namespace("team", VOCABULARY)


@pytest.mark.parametrize(
    ("engines", "extras", "stem"),
    [
        ("team", {}, "team"),
        ("team", {"ngramd_namespace": "ada"}, "team/ada"),
        (None, {"ngramd_namespace": "ada"}, "/ada"),
    ],
)
def test_each_salt_has_a_namespace_of_its_own_under_one_stem(engines, extras, stem):
    salts = [None, "", "alice", "Alice", "alice ", "\udcff", "?", "x" * 9999, "x" * 10_000]
    names = {choose(salt, extras, namespace=engines).namespace for salt in salts}
    assert len(names) == len(salts)
    assert set(map(stem_of, names)) == {stem}


def test_a_salt_without_a_namespace_shares_nothing():
    assert choose("alice").namespace is None
    assert choose("alice", {"ngramd_namespace": ""}, namespace="team").namespace is None


def test_a_salted_request_drafts_from_the_unsalted_base():
    options = choose("alice", namespace="team", base_namespace="manuals")
    assert options.base_namespace == scope_namespace("manuals", VOCABULARY)


def test_a_salt_that_is_not_text_shares_nothing_and_is_not_logged(caplog):
    assert choose(["hunter2"], namespace="team").namespace is None
    assert "cache_salt must be a string, not list" in caplog.text
    assert "hunter2" not in caplog.text


def test_it_imports_neither_torch_nor_vllm():
    program = "import sys, ngramd.integration.core.namespaces; print(*sys.modules)"
    assert not {"torch", "vllm"} & set(run(sys.executable, "-c", program).stdout.split())
