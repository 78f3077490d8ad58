"""A fleet on a real Valkey."""

import base64
import contextlib
import json
import subprocess
import time
from urllib.parse import quote

import numpy as np
import pytest

from benchmarks.support.fleet_servers import VALKEY, Valkey, free_port
from ngramd.shm import Client, PrivateDaemon
from ngramd.shm.admin.control import read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from tests.fleet.hosts import (
    SECRET,
    await_more,
    await_problem,
    await_responses,
    check_sharing,
    entries,
    steady_traffic,
)
from tests.release.test_stored import IN_STATE, LOG, check_it_has_what_6f60da3_stored
from tests.support.corpus import add, count_traces, files_of, held, load, namespace_info
from tests.support.processes import (
    NGRAMD,
    command_lines,
    freeze,
    kill,
    ngramd,
    other_child,
    run,
    thaw,
    wait_until,
)
from tests.support.suffix_traffic import novel_text, suffix

# As docs/fleet.md lists them.
PERMISSIONS = ["+xadd", "+xrange", "+xtrim", "+xdel", "+expire", "+client|setinfo"]


def bulk(tokens, namespace="busy"):
    texts = np.random.default_rng(0).integers(1000, 50_000, (tokens // 5000, 5000))
    return [(namespace, text) for text in texts.tolist()]


def test_hosts_share_and_forget(host, valkey):
    check_sharing(host, valkey.url)
    assert count_traces(entries(valkey, "responses"), SECRET) == 0
    wait_until(lambda: not entries(valkey, "pieces"))


@pytest.mark.parametrize("fault", ["killed", "frozen", "flushed", "full", "its process is killed"])
def test_a_fault_in_mid_run_costs_no_step_and_the_hosts_agree_again(host, valkey, fault):
    names = [host(valkey.url) for _ in range(3)]
    with steady_traffic(names) as responses:
        await_more(responses)
        if fault == "flushed":
            valkey.client.flushall()
        elif fault == "its process is killed":
            kill(other_child(names[0]))
        else:
            begin, end = {
                "killed": (valkey.close, valkey.start),
                "frozen": (lambda: freeze(valkey.process.pid), lambda: thaw(valkey.process.pid)),
                "full": [lambda n=n: valkey.client.config_set("maxmemory", n) for n in (1, 0)],
            }[fault]
            begin()
            for name in names:
                await_problem(name)
            assert "out of touch" in ngramd("status", "--name", names[0]).stdout  # And healthy.
            await_more(responses)
            end()
        await_more(responses)
    await_responses(names, responses)
    wait_until(lambda: not any(read_status(name).fleet.problem for name in names))


@pytest.mark.parametrize("pin", [False, True])
def test_a_response_that_the_sweep_moves_before_it_is_sent_is_sent_at_once(host, valkey, pin):
    sender, receiver = host(valkey.url, corpus_bytes=1 << 20), host(valkey.url)
    add(sender, ("first", [1, 2, 3]))
    wait_until(lambda: namespace_info(receiver, "first"))  # So the scan at its start is over.
    freeze(replication := other_child(sender))
    load(sender, [("moved", SECRET)], pin=pin)
    add(sender, *(("flood", novel_text(1000, seed)) for seed in range(50)))
    thaw(replication)
    wait_until(lambda: namespace_info(receiver, "moved"), timeout_s=20)  # Scans are 60 s apart.


@pytest.mark.parametrize("loss", ["trimmed", "flushed"])
def test_a_forget_reaches_a_host_that_was_down(host, valkey, tmp_path, loss):
    first, second = host(valkey.url), host(valkey.url, state_dir=str(tmp_path))
    add(first, ("acme/ada", SECRET))
    load(first, [("base", [1, 2, 3])], pin=True)
    await_responses([second], [("acme/ada", SECRET), ("base", [1, 2, 3])])
    stop_daemon(second)
    forget_namespace(first, "acme", recursive=True)
    if loss == "flushed":
        valkey.client.flushall()
        wait_until(lambda: entries(valkey, "pins"))
    else:
        for part in range(6):  # Each fits the corpus, so all of it is sent.
            load(first, bulk(900_000, f"busy {part}"))
            wait_until(lambda: read_status(first).fleet.sent_tokens > 900_000 * (part + 1))  # noqa: B023
        wait_until(lambda: 12 << 20 < sum(map(len, entries(valkey, "responses"))) <= 16 << 20)
    second = host(valkey.url, state_dir=str(tmp_path))
    wait_until(lambda: count_traces(files_of(tmp_path), SECRET) == 0)
    assert namespace_info(second, "acme/ada") is None
    assert json.loads((tmp_path / "audit.jsonl").read_text().splitlines()[-1])["by"] == "the fleet"
    third = host(valkey.url)
    wait_until(lambda: namespace_info(third, "base"))
    assert len(entries(valkey, "pins")) == 1


def test_a_forget_that_is_given_in_an_outage_or_offline_follows_later(host, valkey, tmp_path):
    first, second = host(valkey.url, state_dir=str(tmp_path)), host(valkey.url)
    add(first, ("a", [1]), ("b", [2]), ("c", [3]))
    await_responses([second], [("a", [1]), ("b", [2]), ("c", [3])])
    valkey.close()
    unfinished = ngramd("corpus", "forget", "a", "--name", first, check=False)
    assert (unfinished.returncode, "has not taken this yet" in unfinished.stderr) == (1, True)
    stop_daemon(first)
    assert "the fleet keeps" in ngramd("corpus", "forget", "b", "--state-dir", tmp_path).stderr
    valkey.start()
    await_responses([host(valkey.url, state_dir=str(tmp_path)), second], [("c", [3])])


def test_a_response_that_is_open_elsewhere_does_not_bring_it_back(host, valkey):
    first, second = host(valkey.url), host(valkey.url)
    with Client.connect(second, None) as client:
        request = client.open([], suffix("acme"))
        client.propose([request], [SECRET[:100]], 0)
        await_responses([first], [("acme", SECRET[:100])])
        forget_namespace(first, "acme")
        client.propose([request], [SECRET[100:]], 0)
    await_responses([first, second], [])
    add(second, ("acme", [5]))
    await_responses([first, second], [("acme", [5])])


def test_a_corpus_from_before_the_fleet_is_shared_once(host, valkey, tmp_path):
    responses = [(f"user {seed % 50}", novel_text(20, seed)) for seed in range(500)]
    load(alone := host(None, state_dir=str(tmp_path)), responses)
    stop_daemon(alone)
    names = host(valkey.url, state_dir=str(tmp_path)), host(valkey.url)
    await_responses(names, responses)
    assert [read_status(name).fleet.sent_tokens for name in names] == [10_000, 0]


def test_tenants_and_fleets_stay_apart(host, valkey):
    names = [host(valkey.url + "#one"), host(valkey.url + "#one"), host(valkey.url + "#two")]
    rng, responses = np.random.default_rng(0), []
    with Client.connect(names[0], None) as client:
        for _ in range(10):
            texts = {f"t{n}": rng.choice([0, 1, 100 + n], 60).tolist() for n in range(8)}
            requests = [client.open([], suffix(tenant)) for tenant in texts]
            for start in range(0, 60, 6):
                client.propose(requests, [text[start : start + 6] for text in texts.values()], 0)
                time.sleep(0.005)
            responses += texts.items()
    await_responses(names[:2], responses)
    with Client.connect(names[1], None) as client:
        for number in range(8):
            prompts = rng.choice(2, (50, 4)).tolist()
            requests = [client.open(prompt, suffix(f"t{number}")) for prompt in prompts]
            drafted = client.propose(requests, [[]] * 50, 8).tokens
            assert set(drafted.flat) - {-1, 0, 1} == {100 + number}
    assert held(names[2]) == []


def test_the_log_keeps_to_the_retention(host, valkey):
    first = host(valkey.url, retention_s=300)
    load(first, [("a", SECRET)], age_s=295)
    wait_until(lambda: entries(valkey, "responses"))
    wait_until(lambda: not entries(valkey, "responses"))


def test_a_log_that_the_release_wrote_opens_whole(host, valkey):
    for topic, encoded in json.loads(LOG.read_text()).items():
        for data in map(base64.b64decode, encoded):
            valkey.client.xadd(f"ngramd:{{default}}:{topic}", {"data": data})
    await_responses([name := host(valkey.url)], IN_STATE)
    check_it_has_what_6f60da3_stored(name)


def test_entries_that_are_not_ours_are_skipped(host, valkey):
    first = host(valkey.url)
    for topic in ("responses", "pieces", "pins", "forgets"):
        for fields in ({"other": 1}, {"data": b"\x01" + b"\xff" * 40}, {"data": b"[" * 99_999}):
            valkey.client.xadd(f"ngramd:{{default}}:{topic}", fields)
    add(first, ("a", [1]))
    await_responses([host(valkey.url)], [("a", [1])])
    assert read_status(first).fleet.problem is None


def test_tls_and_credentials_work_and_never_show(host, name, tmp_path, new_interpreters):
    key, certificate, password = tmp_path / "key", tmp_path / "certificate", "s3cr3t/p@ss#w0rd"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run(VALKEY.with_name("openssl"), *request.split(), "-keyout", key, "-out", certificate)
    flags = f"--tls-cert-file {certificate} --tls-key-file {key} --tls-ca-cert-file {certificate}"
    flags += f" --user default off --user r0b0t on >{password} ~ngramd:* {' '.join(PERMISSIONS)}"
    files = f"?ssl_ca_certs={certificate}&ssl_certfile={certificate}&ssl_keyfile={key}"
    with contextlib.closing(Valkey(*flags.split(), port_flag="--tls-port")) as server:
        url = f"rediss://r0b0t:{quote(password, safe='')}@127.0.0.1:{server.port}"
        with (tmp_path / "log").open("w") as log:
            command = [*NGRAMD, "start", "--name", name, "--workers=1", "--fleet", url + files]
            daemon = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        with daemon:
            try:
                shown = [daemon.stdout.readline()]
                add(name, ("a", [1]), ("b", [2]))
                forget_namespace(name, "b")
                await_responses([host(url + files)], [("a", [1])])
                wrong_urls = url, url.replace("w0rd", "w0rd1") + files
                problems = [await_problem(host(wrong)) for wrong in wrong_urls]
                assert "certificate verify failed" in problems[0]
                assert "invalid username-password" in problems[1]
                assert read_status(name).fleet.problem is None
                server.close()
                await_problem(name)
                for flags in [], ["--json"]:
                    shown.append(ngramd("status", "--name", name, *flags).stdout)
                shown += map(str, command_lines(daemon.pid))
            finally:
                daemon.terminate()
    everything = "".join([*shown, *problems, (tmp_path / "log").read_text()])
    assert f"out of touch with the fleet at rediss://127.0.0.1:{server.port}" in everything
    assert not any(secret in everything for secret in ("s3cr3t", "w0rd", "r0b0t"))


def test_a_start_with_no_server_warns_and_joins_later(name, valkey, host):
    valkey.close()
    started = ngramd("start", "--name", name, "--detach", env={"NGRAMD_FLEET": valkey.url})
    try:
        assert "Warning: the fleet cannot be reached yet" in started.stderr
        add(name, ("a", [1]))
        valkey.start()
        with PrivateDaemon(1, fleet=valkey.url.replace("redis", "valkey")) as other:
            await_responses([other.name], [("a", [1])])
    finally:
        stop_daemon(name)


def test_a_socket_will_do(host, tmp_path):
    with contextlib.closing(Valkey("--unixsocket", str(tmp_path / "s"))) as server:
        add(host(f"unix://{tmp_path}/s"), ("a", [1]))
        await_responses([host(server.url)], [("a", [1])])


def test_an_unknown_option_is_refused_at_the_start(name):
    url = f"redis://:s3cr3t@127.0.0.1:{free_port()}?ssl_ca_cert=/x"
    refusal = ngramd("start", "--name", name, "--detach", "--fleet", url, check=False).stderr
    assert ("'ssl_ca_cert'" in refusal, "s3cr3t" in refusal) == (True, False)
