"""What the adapters let into the corpus, and under which namespace. The engines are stand-ins."""

import collections
import contextlib
import sys
from types import SimpleNamespace

import pytest

from ngramd.integration.core.async_steps import AsyncStepRing
from ngramd.integration.core.namespaces import scope_namespace
from ngramd.integration.core.request_options import PREDICTION_CHARACTERS_MAX
from ngramd.shm import Client, DraftOptions
from ngramd.shm.admin.control import read_status
from tests.support.corpus import list_sizes
from tests.support.processes import unique_name
from tests.support.stand_in_engines import MAX_MODEL_LEN, UNSENT, K, V1Engine, V2Engine, new_config

# No token comes twice, so a request's own history never gives the next one.
PROMPT = list(range(100, 120))
RESPONSE = list(range(1000, 1020))
OTHER_PROMPT = list(range(200, 210))
CUE = 8
EVERY_DRAFT = {"min_confidence": 0}  # To the governor, a stand-in's steps are too short for any.

generations = pytest.mark.parametrize("generation", [V1Engine, V2Engine])


class Tokenizer:
    def __init__(self, vocabulary):
        self.get_vocab = lambda: vocabulary
        self.texts = []

    def encode(self, text, add_special_tokens):
        assert not add_special_tokens
        self.texts.append(text)
        return list(map(int, text.split()))


@pytest.fixture
def new_engine(daemon, monkeypatch):
    with contextlib.ExitStack() as engines:

        def build(generation, tokenizer=None, **options):
            config = new_config(name=daemon.name, **EVERY_DRAFT | options)
            config.model_config.skip_tokenizer_init = tokenizer is None
            loader = SimpleNamespace(cached_tokenizer_from_config=lambda _config: tokenizer)
            monkeypatch.setitem(sys.modules, "vllm.tokenizers", loader)
            return engines.enter_context(contextlib.closing(generation(config)))

        yield build


@pytest.fixture(autouse=True)
def _no_rate_limit(monkeypatch):
    monkeypatch.setattr("ngramd.shm.log.MESSAGES_PER_WINDOW", sys.maxsize)


@pytest.fixture
def team():
    return unique_name()


@pytest.fixture
def stored(monkeypatch):
    """Record, in order, the tokens that steps pass to each namespace."""
    namespaces, tokens = {}, collections.defaultdict(list)
    real_open, real_propose, real_step = Client.open, Client.propose, AsyncStepRing.step

    def open_(client, prompt, options, borrow=False):
        handle = real_open(client, prompt, options, borrow=borrow)
        namespaces[handle] = options.namespace and options.namespace.rpartition("@")[0]
        return handle

    def note(handles, rows):
        for handle, row in zip(handles, rows, strict=True):
            if namespaces[handle]:
                tokens[namespaces[handle]] += [token for token in row if token != -1]

    def propose(client, handles, rows, k):
        note(handles, rows)
        return real_propose(client, handles, rows, k)

    def step(ring, sampled, keys, handles, k):
        rows = sampled.packed[len(keys) :].view(len(keys), -1).tolist()
        counts = sampled.counts.tolist()
        note(handles, [row[len(row) - count :] for row, count in zip(rows, counts, strict=True)])
        real_step(ring, sampled, keys, handles, k)

    monkeypatch.setattr(AsyncStepRing, "step", step)
    monkeypatch.setattr(Client, "open", open_)
    monkeypatch.setattr(Client, "propose", propose)
    return tokens


def answer(engine, extra_args=None, salt=None):
    engine.add("answering", PROMPT, extra_args=extra_args, salt=salt)
    for start in range(0, len(RESPONSE), 2):
        engine.step(answering=RESPONSE[start : start + 2])
    engine.finish("answering")


def drafts_on(engine, text, extra_args=None, salt=None):
    """Return whether a request that begins with `text` gets its continuation as a draft."""
    engine.add("asking", OTHER_PROMPT + text[: CUE - 1], extra_args=extra_args, salt=salt)
    (draft,) = engine.step(asking=text[CUE - 1 : CUE])
    engine.finish("asking")
    return draft[:2] == text[CUE : CUE + 2]


@generations
@pytest.mark.parametrize("second", [V1Engine, V2Engine])
def test_a_response_is_drafted_in_a_second_engine_and_its_prompt_is_not(
    new_engine, team, generation, second
):
    answer(new_engine(generation, namespace=team))
    assert drafts_on(new_engine(second, namespace=team), RESPONSE)
    assert not drafts_on(new_engine(second, namespace=team), PROMPT)
    assert not drafts_on(new_engine(second, namespace=unique_name()), RESPONSE)


@generations
def test_nothing_is_shared_unless_someone_asks(new_engine, generation, stored):
    engine = new_engine(generation)
    answer(engine)
    assert not drafts_on(engine, RESPONSE)
    assert stored == {}


@generations
@pytest.mark.parametrize("extras", [{}, {"ngramd_namespace": "ada"}])
def test_only_the_same_cache_salt_is_drafted_a_response(new_engine, team, generation, extras):
    engine = new_engine(generation, namespace=team)
    answer(engine, extras, salt="alice")
    assert drafts_on(engine, RESPONSE, extras, salt="alice")
    for salt in ("bob", None):
        for forged in ({}, {"cache_salt": "alice"}, {"ngramd_cache_salt": "alice"}):
            assert not drafts_on(engine, RESPONSE, extras | forged, salt=salt)


@generations
def test_a_request_whose_salt_is_unknown_shares_nothing(
    new_engine, team, generation, stored, caplog
):
    answer(new_engine(generation), salt=UNSENT)
    assert "cache_salt" not in caplog.text  # It had no namespace to lose.
    engine = new_engine(generation, namespace=team)
    answer(engine, salt=UNSENT)
    assert stored == {}
    answer(engine)
    assert not drafts_on(engine, RESPONSE, salt=UNSENT)
    assert drafts_on(engine, RESPONSE, {"ngramd_prediction": RESPONSE}, salt=UNSENT)
    assert "If VLLM_PLUGINS is set, add ngramd to it" in caplog.text


def test_a_namespace_is_scoped_to_the_tokenizer(new_engine, team, client):
    answer(new_engine(V1Engine, Tokenizer({"a": 0}), namespace=team))
    for tokenizer in (Tokenizer({"b": 0}), None):
        assert not drafts_on(new_engine(V1Engine, tokenizer, namespace=team), RESPONSE)
    options = DraftOptions(drafter="suffix", namespace=scope_namespace(team, {"a": 0}))
    (draft,) = client.propose([client.open(RESPONSE[:CUE], options)], [[]], 2).tolist()
    assert draft == RESPONSE[CUE : CUE + 2]


def test_an_engine_starts_where_its_tokenizer_will_not_load(daemon, team, caplog):
    config = new_config(name=daemon.name, namespace=team, **EVERY_DRAFT)
    config.model_config.skip_tokenizer_init = False  # There is no vLLM here to load one.
    with contextlib.closing(V1Engine(config)) as engine:
        answer(engine)
        assert drafts_on(engine, RESPONSE)
    assert "goes on without the tokenizer" in caplog.text


@generations
def test_a_requests_namespace_is_apart_from_its_engines_and_from_all_others(
    new_engine, team, generation
):
    engine = new_engine(generation, namespace=team)
    answer(engine, {"ngramd_namespace": "ada"})
    assert drafts_on(engine, RESPONSE, {"ngramd_namespace": "ada", "for_another_plugin": 1})
    assert not drafts_on(engine, RESPONSE, {"ngramd_namespace": "bob"})
    assert not drafts_on(engine, RESPONSE)
    assert not drafts_on(new_engine(generation), RESPONSE, {"ngramd_namespace": "ada"})


@generations
def test_no_caller_can_name_an_operators_namespace(new_engine, team, generation):
    answer(new_engine(generation, namespace=team))
    answer(new_engine(generation, namespace=team), {"ngramd_namespace": "ada"})
    engine = new_engine(generation)
    for guess in (team, f"{team}/ada"):
        assert not drafts_on(engine, RESPONSE, {"ngramd_namespace": guess})
    answer(engine, {"ngramd_namespace": team})
    assert drafts_on(engine, RESPONSE, {"ngramd_namespace": team})


@generations
@pytest.mark.parametrize("nothing", ["", None])
def test_a_request_can_stay_out_of_its_engines_namespace(
    new_engine, team, generation, nothing, stored, caplog
):
    engine = new_engine(generation, namespace=team)
    answer(engine)
    assert not drafts_on(engine, RESPONSE, {"ngramd_namespace": nothing})
    assert stored == {team: RESPONSE}
    assert caplog.text == ""


@generations
@pytest.mark.parametrize("prediction", [RESPONSE, " ".join(map(str, RESPONSE))])
def test_a_prediction_is_drafted_from_and_not_stored(new_engine, team, generation, prediction):
    engine = new_engine(generation, Tokenizer({}), namespace=team)
    assert drafts_on(engine, RESPONSE, {"ngramd_prediction": prediction})
    assert not drafts_on(engine, RESPONSE)


def test_a_huge_prediction_is_cut_and_tokenized_once_for_all_its_samples(new_engine):
    tokenizer = Tokenizer({})
    engine = new_engine(V2Engine, tokenizer)
    text = " ".join(map(str, RESPONSE)) + " 7" * PREDICTION_CHARACTERS_MAX
    assert all(drafts_on(engine, RESPONSE, {"ngramd_prediction": text}) for _sample in range(3))
    assert list(map(len, tokenizer.texts)) == [PREDICTION_CHARACTERS_MAX]
    assert not drafts_on(engine, RESPONSE, {"ngramd_prediction": [7] * MAX_MODEL_LEN + RESPONSE})


@generations
@pytest.mark.parametrize(
    ("extra_args", "cause"),
    [
        ({"ngramd_namespace": 42.0}, "ngramd_namespace must be a string or an integer, not float"),
        ({"ngramd_namespace": True}, "or an integer, not bool"),
        ({"ngramd_namespace": "secret" * 17}, "1 to 100 bytes"),
        ({"ngramd_namespace": "secret\x1b[2J"}, "printable"),
        ({"ngramd_namespace": "secret\ud800"}, "printable"),
        ({"ngramd_namspace": "secret"}, "'ngramd_namspace' is neither"),
        ({"ngramd": {"namespace": "secret"}}, "'ngramd' is neither"),
        ({"ngramd_prediction": 1.5}, "must be text or token ids, not float"),
        ({"ngramd_prediction": [1, "secret"]}, "not a token id"),
        ({"ngramd_prediction": [1 << 40]}, "not a token id"),
        ({"ngramd_prediction": "secret"}, "no tokenizer"),
        (7, "not iterable"),
    ],
)
def test_a_bad_value_is_logged_and_its_request_drafts_alone(
    new_engine, team, generation, extra_args, cause, stored, caplog
):
    engine = new_engine(generation, namespace=team)
    engine.add("bad", PROMPT + PROMPT[:CUE], extra_args=extra_args)
    engine.add("good", PROMPT)
    bad, _good = engine.step(bad=PROMPT[CUE : CUE + 1], good=RESPONSE[:1])
    assert bad[0] == PROMPT[CUE + 1]
    assert stored == {team: RESPONSE[:1]}
    assert cause in caplog.text
    assert "secret" not in caplog.text


def test_the_ngram_drafter_says_that_it_takes_neither(new_engine, caplog):
    engine = new_engine(V1Engine, drafter="ngram", min_confidence=None)
    assert not drafts_on(engine, RESPONSE, {"ngramd_prediction": RESPONSE})
    assert "ngramd_prediction needs the suffix drafter" in caplog.text


@pytest.mark.parametrize("skipped", [{0}, {1, 2}, {8, 9}, {0, 1, 5, 9}])
def test_on_v1_each_token_is_stored_once_whichever_steps_vllm_skips(
    new_engine, team, stored, skipped
):
    engine = new_engine(V1Engine, namespace=team)
    engine.add("a", PROMPT)
    if 0 not in skipped:
        engine.step(a=[])  # A chunk of the prefill.
    for step in range(10):
        (engine.sample if step in skipped else engine.step)(a=RESPONSE[2 * step : 2 * step + 2])
    engine.finish("a")
    assert stored == {team: RESPONSE}


def test_on_v1_streamed_input_is_not_stored(new_engine, team, stored):
    engine = new_engine(V1Engine, namespace=team)
    engine.add("a", PROMPT)
    engine.step(a=RESPONSE[:2])
    engine.histories["a"][-1:] = OTHER_PROMPT
    engine.requests["a"].num_prompt_tokens = len(engine.histories["a"])
    engine.requests["a"].output_token_ids.clear()
    engine.input_batch.req_ids = []
    engine.step(a=RESPONSE[2:4])
    engine.finish("a")
    assert stored == {team: RESPONSE[:4]}


def test_on_v2_a_response_is_stored_whole_across_a_preemption(new_engine, team, stored):
    engine = new_engine(V2Engine, namespace=team)
    engine.add("a", PROMPT)
    engine.step(a=RESPONSE[:K])
    engine.step(a=RESPONSE[K : CUE + 1])
    engine.preempt("a")
    engine.add("a", PROMPT + RESPONSE[: CUE + 1], len(PROMPT))
    engine.step(a=[])
    engine.step(a=RESPONSE[CUE + 1 : CUE + K])
    assert stored == {team: RESPONSE[: CUE + K]}
    assert drafts_on(engine, RESPONSE)


def test_on_v2_neither_the_warm_up_nor_streamed_input_is_stored(new_engine, team, stored):
    engine = new_engine(V2Engine, namespace=team)
    for request_id in ("_warmup_0_", "_v2_mixed_warmup_decode_", "a"):
        engine.add(request_id, PROMPT)
        engine.step(**{request_id: RESPONSE[:2]})
    engine.add("a", PROMPT + RESPONSE[:1] + OTHER_PROMPT)
    engine.step(a=RESPONSE[2:4])
    assert stored == {team: RESPONSE[:4]}


@pytest.mark.parametrize("kind", [V1Engine, V2Engine])
def test_every_request_drafts_from_the_base_and_counts_under_the_engines_name(daemon, kind):
    base, text = unique_name(), list(range(10, 40))
    loader = kind(new_config(name=daemon.name, namespace=base))
    loader.add("a", [1])
    loader.step(a=text[:1])
    for start in range(1, len(text), 3):
        loader.step(a=text[start : start + 3])
    loader.close()
    options = {"base_namespace": base, "engine_name": base, "min_confidence": 0}
    engine = kind(new_config(name=daemon.name, **options))
    engine.add("plain", text[:5])
    engine.add("tenant", text[:5], extra_args={"ngramd_namespace": base})
    assert engine.step(plain=text[5:6], tenant=text[5:6]) == [text[6:11]] * 2
    engine.close()
    sizes = {size.namespace.partition("@")[0]: size[1:] for size in list_sizes(daemon.name)}
    assert (sizes[base], sizes[f"/{base}"]) == ((1, 30), (1, 1))
    assert read_status(daemon.name).by_engine[base].drafted_tokens == 10
