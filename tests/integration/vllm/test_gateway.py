"""The option `namespace_header`. tests/deploy adds nginx, and tests/real_vllm a real server."""

import asyncio
import json
import shlex
import sys
from types import SimpleNamespace

import pytest

from ngramd.integration.core.engine import VOUCHED_KEY
from ngramd.integration.core.options import parse_adapter_options
from ngramd.integration.vllm.generations import V1_CLASS
from tests.support.processes import ngramd
from tests.support.stand_in_api_server import StandInApiServer

OPTIONS = {"namespace": "shop", "namespace_header": "X-Tenant"}
CLAIMS = {"ngramd_namespace": "victim", VOUCHED_KEY: "victim"}


@pytest.fixture(autouse=True)
def _no_rate_limit(monkeypatch):
    monkeypatch.setattr("ngramd.shm.log.MESSAGES_PER_WINDOW", sys.maxsize)


async def call(server, scope, message):
    sent = []

    async def receive():
        return message

    async def send(answer):
        sent.append(answer)

    await server(scope, receive, send)
    return sent


def start(server):
    return asyncio.run(call(server, {"type": "lifespan"}, {"type": "lifespan.startup"}))


def started(**options):
    server = StandInApiServer(**options)
    assert start(server) == []
    return server


async def ask(server, values, extras=None, kind="http"):
    scope = {"type": kind, "headers": [(b"x-tenant", value) for value in values]}
    *_, answer = await call(server, scope, {"body": json.dumps({"vllm_xargs": extras}).encode()})
    return json.loads(answer["body"])


def namespace_of(server, *arguments):
    return asyncio.run(ask(server, *arguments))


@pytest.mark.parametrize("kind", ["http", "websocket"])
@pytest.mark.parametrize("extras", [None, CLAIMS, {"ngramd_namespace": ["not", "text"]}])
@pytest.mark.parametrize("tenant", ["acme", "42", "acme/ada", "Müller & Söhne"])
def test_the_header_names_the_namespace_whatever_the_caller_says(tenant, extras, kind, caplog):
    assert namespace_of(started(**OPTIONS), [tenant.encode()], extras, kind) == f"shop/{tenant}"
    assert caplog.text == ""


def test_concurrent_requests_each_keep_their_own():
    server, tenants = started(namespace_header="x-TENANT"), [[b"a"], [], [b"b"], [b"c"]]

    async def ask_all():
        return await asyncio.gather(*(ask(server, values) for values in tenants))

    assert asyncio.run(ask_all()) == ["/a", None, "/b", "/c"]


@pytest.mark.parametrize("extras", [None, CLAIMS])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([], "it lacks the X-Tenant header"),
        ([b"secret", b"acme"], "is repeated"),
        ([b"secret, acme"], "has a comma"),
        ([b" "], "1 to 100 bytes"),
        ([b"secret" * 17], "1 to 100 bytes"),
        ([b"secret\x1b[2J"], "printable"),
        ([b"secret\xff"], "is not UTF-8"),
    ],
)
def test_without_one_good_value_not_even_the_engines_namespace_is_used(
    values, cause, extras, caplog
):
    assert namespace_of(started(**OPTIONS), values, extras) is None
    (message,) = caplog.messages
    assert cause in message
    assert "secret" not in message


def test_a_caller_can_still_opt_out():
    assert namespace_of(started(**OPTIONS), [b"acme"], {"ngramd_namespace": ""}) is None


@pytest.mark.parametrize("extras", [None, CLAIMS, {VOUCHED_KEY: list(b"victim")}])
def test_without_the_middleware_nothing_is_shared_and_the_log_names_the_flag(extras, caplog):
    assert namespace_of(started(has_middleware=False, **OPTIONS), [b"acme"], extras) is None
    assert "--middleware ngramd.integration.NamespaceMiddleware" in caplog.text


def test_an_engine_that_lacks_its_api_servers_option_shares_nothing():
    server = StandInApiServer(namespace="shop")
    server.state.vllm_config.speculative_config.speculator_options = OPTIONS
    assert start(server) == []
    assert namespace_of(server, [b"acme"], {"ngramd_namespace": "victim"}) is None


@pytest.mark.parametrize(
    ("speculative", "additional", "starts"),
    [
        (SimpleNamespace(model=V1_CLASS), {"ngramd": OPTIONS}, True),
        (SimpleNamespace(model=V1_CLASS), {}, False),
        (SimpleNamespace(speculator_options=None), {"ngramd": OPTIONS}, False),  # V2 ignores it.
        (None, {}, False),
    ],
)
def test_the_middleware_stops_the_start_unless_the_engine_has_the_option(
    speculative, additional, starts
):
    server = StandInApiServer()
    vars(server.state.vllm_config).update(
        speculative_config=speculative, additional_config=additional
    )
    sent = start(server)
    assert [one["type"] for one in sent] == ([] if starts else ["lifespan.startup.failed"])
    assert all("lacks ngramd's option namespace_header" in one["message"] for one in sent)


@pytest.mark.parametrize("number", [42, 0, -7, 2**63])
def test_an_integer_names_the_same_namespace_as_its_digits(number):
    by_body, by_header = started(has_middleware=False, namespace="shop"), started(**OPTIONS)
    assert namespace_of(by_body, [], {"ngramd_namespace": number}) == f"shop/{number}"
    assert namespace_of(by_header, [b"%d" % number], {"ngramd_namespace": 0}) == f"shop/{number}"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"namespace_header": ""}, "the name of an HTTP header"),
        ({"namespace_header": "X-Tenant: acme"}, "the name of an HTTP header"),
        ({"namespace_header": True}, "the name of an HTTP header"),
        ({"namespace_header": "Authorization"}, "holds a secret"),
        ({"namespace_header": "X-Tenant", "drafter": "ngram"}, "not an option of the ngram"),
    ],
)
def test_a_bad_option_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        parse_adapter_options(given, {})


@pytest.mark.parametrize("version", ["0.32", "0.36"])
def test_vllm_config_prints_the_option_and_each_middleware(version):
    flags = f"--vllm={version}", "--namespace-header=X-Tenant", "--predictions"
    *_, config, first, predictions, second, namespaces = shlex.split(
        ngramd("vllm-config", *flags).stdout
    )
    assert '{"namespace_header": "X-Tenant"}' in config
    assert first == second == "--middleware"
    assert predictions == "ngramd.integration.PredictionMiddleware"
    assert namespaces == "ngramd.integration.NamespaceMiddleware"
