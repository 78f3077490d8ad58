"""What cuts one request's drafts, and where its stored response ends."""

import contextlib
from types import SimpleNamespace

import pytest

from ngramd.shm.admin.control import read_status
from tests.support.processes import wait_until
from tests.support.stand_in_engines import K, V1Engine, V2Engine, new_config

PROMPT = [*range(10, 40), *range(10, 20)]
NEXT = [21, 22, 23, 24, 25]


@pytest.fixture(params=[V1Engine, V2Engine])
def new_engine(request, daemon):
    def build(hf_config=None, **options):
        config = new_config(**{"name": daemon.name} | options)
        config.model_config.hf_config = hf_config
        return engines.enter_context(contextlib.closing(request.param(config)))

    with contextlib.ExitStack() as engines:
        yield build


def drafts(engine, **sampled):
    """Run a step, and return its drafts without V2's filler tokens."""
    rows = zip(engine.step(**sampled), sampled.values(), strict=True)
    return [[token for token in draft if token != new[-1]] for draft, new in rows]


def test_a_request_can_limit_its_own_drafts(new_engine, drafter, caplog):
    engine = new_engine(drafter=drafter)
    limits = {"none": 0, "two": 2, "huge": 10**30, "null": None}
    for name, limit in limits.items():
        engine.add(name, PROMPT, extra_args={"ngramd_max_draft_tokens": limit})
    assert drafts(engine, **dict.fromkeys(limits, [20])) == [[], NEXT[:2], NEXT, NEXT]  # noqa: RUF024
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("limit", "cause"),
    [(-1, "negative"), ("2", "type str"), (1.5, "type float"), (True, "type bool"), ([1], "list")],
)
def test_a_bad_limit_is_logged_and_ignored(new_engine, caplog, limit, cause):
    engine = new_engine(min_confidence=0)
    extra_args = {"ngramd_max_draft_tokens": limit, "ngramd_prediction": [20, 1, 2, 3, 4, 5]}
    engine.add("bad", [7], extra_args=extra_args)
    engine.add("good", PROMPT)
    assert drafts(engine, bad=[20], good=[20]) == [[1, 2, 3, 4, 5], NEXT]
    assert "ngramd_max_draft_tokens, which must be an integer from 0 up" in caplog.text
    assert cause in caplog.text


def test_a_limit_holds_beside_a_bad_namespace(new_engine):
    engine = new_engine()
    engine.add("a", PROMPT, extra_args={"ngramd_max_draft_tokens": 1, "ngramd_namespace": 7.5})
    assert drafts(engine, a=[20]) == [NEXT[:1]]


@pytest.mark.parametrize(
    "hf_config",
    [
        SimpleNamespace(image_token_id=99, video_token_id=None, eos_token_id=7),
        SimpleNamespace(image_token_index=99),
        SimpleNamespace(thinker_config=SimpleNamespace(audio_token_index=99)),
    ],
)
@pytest.mark.parametrize("options", [{"prompt_lookup_min": 2}, {"min_confidence": 0}], ids=str)
def test_a_draft_ends_before_a_placeholder(new_engine, hf_config, options):
    engine = new_engine(hf_config, **options)
    engine.add("a", [5, 6, 7, 99, 8, 5])
    assert drafts(engine, a=[6]) == [[7]]


@pytest.mark.parametrize(
    ("sampling", "length"),
    [
        ({"eos_token_id": 23}, 2),
        ({"stop_token_ids": [1 << 40, 22]}, 1),
        ({"max_tokens": 5}, 3),
        ({"max_tokens": 2}, 0),
        ({"eos_token_id": None, "max_tokens": None}, K),
    ],
    ids=str,
)
def test_a_responses_last_token_is_left_to_the_model(new_engine, sampling, length):
    engine = new_engine(min_confidence=0)
    engine.add("a", PROMPT, extra_args={"ngramd_prediction": [1]}, sampling=sampling)
    assert drafts(engine, a=[20]) == [NEXT[:length]]


@pytest.mark.parametrize("sampling", [{"eos_token_id": 103}, {"max_tokens": 4}], ids=str)
def test_nothing_past_a_responses_end_is_stored(new_engine, name, start_daemon, sampling):
    start_daemon(1)
    engine = new_engine(name=name, namespace="team")
    engine.add("a", PROMPT, sampling=sampling)
    for tokens in ([100, 101], [102, 103, 104], [105]):  # The last was in flight already.
        engine.step(a=tokens)
    engine.finish("a")
    engine.add("b", PROMPT)
    engine.step(b=[7])
    engine.finish("b")
    wait_until(lambda: read_status(name).stored_tokens >= 4 + 1)
    wait_until(lambda: read_status(name).workers[0].requests == 0)
    assert read_status(name).stored_tokens == 4 + 1
