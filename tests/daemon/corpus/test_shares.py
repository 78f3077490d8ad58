"""What a full corpus keeps: fair shares, pins and bases."""

import json
import random

import numpy as np
import pytest

from ngramd.shm import Client, DaemonError, DraftOptions
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace, list_namespace_info
from tests.support.corpus import add, held, load, namespace_info, snapshot_of
from tests.support.processes import ngramd
from tests.support.suffix_traffic import decode, forked_text, novel_text, suffix

MIB = 1 << 20


def flood(tokens, namespace_of=lambda _number: "busy", length=500, seed=0):
    texts = np.random.default_rng(seed).integers(2 << 20, 3 << 20, (tokens // length, length))
    return [(namespace_of(number), text) for number, text in enumerate(texts.tolist())]


@pytest.mark.parametrize("busy", ["busy", "busy/{}@0123456789abcdef"])
def test_a_quiet_tenant_still_drafts_after_another_has_stored_two_million(start_daemon, name, busy):
    start_daemon(2, corpus_bytes=16 * MIB)
    quiet = [("quiet", novel_text(300, seed)) for seed in range(10)]
    add(name, *quiet, *flood(2_000_000, busy.format))
    options = DraftOptions(drafter="suffix", base_namespace="quiet")
    with Client.connect(name, None) as client:
        for _, text in quiet:
            assert decode(client, options, [], text)[1] > 240
    assert sorted(one for one in held(name) if one[0] == "quiet") == sorted(quiet)
    assert namespace_info(name, "quiet").evictions == 0
    corpus = json.loads(ngramd("status", "--name", name, "--json").stdout)["corpus"]
    assert (corpus["tenants"], corpus["fill"] > 0.9) == (2, True)
    assert corpus["evicted_responses"] + len(held(name)) == 4010


def test_a_tenant_above_its_share_loses_its_oldest_and_keeps_the_share(start_daemon, name):
    start_daemon(1, corpus_bytes=4 * MIB)
    first = flood(140_000, lambda _: "first", seed=1)
    add(name, *first, *flood(1_000_000))
    kept, share = namespace_info(name, "first"), read_status(name).corpus.share_bytes
    assert 0.95 * share < kept.bytes <= share
    assert kept.evictions + kept.responses == len(first)
    assert sorted(one for one in held(name) if one[0] == "first") == sorted(first[kept.evictions :])


def test_the_users_of_one_engine_have_shares_of_its_share(start_daemon, name):
    start_daemon(1, corpus_bytes=4 * MIB)
    text = novel_text(300)
    add(name, ("shop/ada", text), *flood(1_000_000, lambda _: "shop/bob"))
    assert ("shop/ada", text) in held(name)


def test_more_tenants_than_can_have_a_share_still_store(start_daemon, name):
    start_daemon(1, corpus_bytes=MIB)
    responses = flood(200_000, "tenant {}".format, length=50)
    add(name, *responses)
    assert set(map(str, responses[-100:])) <= set(map(str, held(name)))


@pytest.mark.parametrize("length", [1, 2, 8])
def test_short_responses_are_packed(start_daemon, name, length):
    start_daemon(2)
    add(name, *flood(3000 * length, lambda number: f"user {number % 3}", length))
    sizes = list_namespace_info(name)
    assert sum(size.tokens for size in sizes) == 3000 * length
    assert sum(size.bytes for size in sizes) / 3000 < 29 * (length + 4.5)


def test_a_pin_outlasts_floods_and_a_restart_until_it_is_forgotten(start_daemon, name, tmp_path):
    settings = {"corpus_bytes": 4 * MIB, "state_dir": str(tmp_path / "state")}
    start_daemon(1, **settings)
    base = flood(60_000, lambda _: "base", seed=1)
    (path := tmp_path / "base").write_bytes(snapshot_of(base))
    ngramd("corpus", "import", path, "--name", name)
    for _ in range(2):  # The first pins what is there already.
        ngramd("corpus", "import", path, "--name", name, "--pin")
    for seed in (2, 3):
        add(name, *flood(500_000, lambda number: f"tenant {number % 9}", seed=seed))
        assert sorted(one for one in held(name) if one[0] == "base") == sorted(base)
        assert namespace_info(name, "base")[-2:] == (0, True)
        stop_daemon(name)
        start_daemon(2, **settings)
    assert read_status(name).corpus.pinned_bytes == namespace_info(name, "base").bytes
    forget_namespace(name, "base")
    assert read_status(name).corpus.pinned_bytes == 0


def test_pins_that_would_fill_the_corpus_are_refused_whole(start_daemon, name, tmp_path):
    start_daemon(1, corpus_bytes=4 * MIB)
    (path := tmp_path / "base").write_bytes(snapshot_of(flood(100_000)))
    refusal = ngramd("corpus", "import", path, "--name", name, "--pin", check=False)
    assert (refusal.returncode, held(name)) == (1, [])
    assert "and 2.0 MiB are left, as pins may take 50% of the corpus" in refusal.stderr


def test_a_corpus_too_small_for_its_pins_does_not_start(start_daemon, name, tmp_path):
    start_daemon(1, state_dir=str(tmp_path))
    load(name, flood(100_000), pin=True)
    stop_daemon(name)
    before = (tmp_path / "corpus.snapshot").read_bytes()
    with pytest.raises(DaemonError, match="pins need more than 50% of the corpus"):
        start_daemon(1, state_dir=str(tmp_path), corpus_bytes=MIB)
    assert (tmp_path / "corpus.snapshot").read_bytes() == before


@pytest.mark.parametrize("tree", [False, True])
def test_tenants_draft_from_a_base_and_their_own_and_never_add_to_it(start_daemon, name, tree):
    start_daemon(2)
    common, adas = novel_text(200), novel_text(200, 1)
    load(name, [("base", common)], pin=True)
    with Client.connect(name, None) as client:

        def accepted(namespace, text, base="base"):
            return decode(client, suffix(namespace, base_namespace=base, tree=tree), [], text)[1]

        assert accepted("carl", common, base=None) == 0
        assert accepted("ada", adas) == 0
        assert min(accepted(namespace, common) for namespace in ("ada", "bob", None)) > 150
        assert accepted("ada", adas) > 150
        assert accepted(None, adas) == accepted("bob", adas) == 0
    assert [one for one in held(name) if one[0] == "base"] == [("base", common)]


def test_a_base_drafts_as_well_as_the_same_text_in_the_tenants_own(start_daemon, name):
    start_daemon(1)
    rng = random.Random(0)
    text = forked_text(rng, 30_000)
    parts = [text[start : start + 300] for start in range(0, len(text), 300)]
    load(name, [(namespace, part) for namespace in ("base", "own") for part in parts[:80]])
    with Client.connect(name, None) as client:
        based, own = (
            sum(decode(client, options, [], part)[1] for part in parts[80:])
            for options in (suffix("tenant", base_namespace="base"), suffix("own"))
        )
    assert based > 0.97 * own > 1000


def test_a_base_cannot_be_the_namespace():
    with pytest.raises(ValueError, match="never added to"):
        suffix("a", base_namespace="a")
    with pytest.raises(ValueError, match='base_namespace needs drafter="suffix"'):
        DraftOptions(drafter="ngram", base_namespace="a")


@pytest.mark.parametrize("names_before", [0, 30_000])
def test_every_tenant_that_can_have_a_share_keeps_it_through_a_flood(
    start_daemon, name, names_before
):
    """The corpus has an eighth of the default size, so an eighth of its 34,000 tenants."""
    start_daemon(1, corpus_bytes=32 * MIB)
    load(name, [(f"busy/{number}", [number]) for number in range(names_before)])
    quiet = [(f"tenant {number}", [number, 1, 2]) for number in range(4250)]
    load(name, quiet)
    load(name, flood(2_000_000))
    assert sorted(one for one in held(name) if one[0].startswith("tenant")) == sorted(quiet)
    assert read_status(name).corpus.tenants == len(quiet) + 1
