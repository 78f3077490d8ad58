"""`deploy/nginx.conf` on a real nginx, in front of the middleware on a real Uvicorn."""

import json
import socket
import threading

import pytest
import uvicorn

from tests.support.nginx import KEYS, key_of, nginx, post
from tests.support.processes import wait_until
from tests.support.stand_in_api_server import StandInApiServer

PATH = "/v1/completions"
CLAIM = json.dumps({"vllm_xargs": {"ngramd_namespace": "victim"}}).encode()


def new_server(**options):
    return uvicorn.Server(uvicorn.Config(StandInApiServer(**options), log_config=None))


@pytest.fixture(scope="module")
def engine():
    server = new_server(namespace="shop", namespace_header="X-Tenant")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def gateway(engine, tmp_path_factory):
    with nginx(tmp_path_factory.mktemp("nginx"), engine) as port:
        yield port


@pytest.mark.parametrize("tenant", KEYS)
@pytest.mark.parametrize(
    "headers",
    [
        [],
        [("X-Tenant", "victim")],
        [("x-tenant", "victim"), ("X-TENANT", "victim")],
        [("X_Tenant", "victim")],
        [("Connection", "close, X-Tenant")],  # This asks a proxy to drop the header.
    ],
    ids=str,
)
def test_a_caller_gets_the_namespace_of_its_key(gateway, tenant, headers):
    assert post(gateway, PATH, CLAIM, key_of(tenant), *headers) == (200, f'"shop/{tenant}"')


def test_so_does_a_large_body(gateway):
    body = CLAIM + b" " * (8 << 20)
    assert post(gateway, PATH, body, key_of("acme")) == (200, '"shop/acme"')


@pytest.mark.parametrize("key", [[], [("Authorization", "Bearer wrong")]])
def test_a_caller_without_a_key_is_refused(gateway, key):
    assert post(gateway, PATH, CLAIM, ("X-Tenant", "acme"), *key)[0] == 401


def test_only_the_api_is_exposed(gateway):
    assert post(gateway, "/invocations", CLAIM, key_of("acme"))[0] == 404


@pytest.mark.parametrize("headers", [[], [("X-Tenant", "victim"), ("x-tenant", "acme")]])
def test_behind_a_gateway_that_omits_or_appends_the_header_nothing_is_shared(engine, headers):
    assert post(engine, PATH, CLAIM, *headers) == (200, "null")
