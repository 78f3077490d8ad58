"""`tune --server`, on a server whose costs are known. `tune_accuracy` measures a real one."""

import http.server
import json
import threading
from types import SimpleNamespace

import pytest

from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.tune import costs


@pytest.fixture
def server(monkeypatch):
    """Serve completions on a fake clock. A row with a long context costs more than a token."""
    clock_ms, cached = [0], set()
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: clock_ms[0] / 1e3))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"data": [{"id": "m", "max_model_len": 1048}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompts, tokens = list(map(tuple, body["prompt"])), body["max_tokens"]
            step_ms = 10 + sum(0.5 + len(prompt) // 1000 for prompt in prompts)
            clock_ms[0] += tokens * step_ms + 0.2 * sum(map(len, set(prompts) - cached))
            cached.update(prompts)
            self.answer({"usage": {"completion_tokens": tokens * len(prompts)}})

        def answer(self, body):
            self.send_response(200 if self.headers["Authorization"] == "Bearer key" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever).start()
        yield f"http://127.0.0.1:{running.server_port}/v1/"
        running.shutdown()


def test_it_finds_the_costs(server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    found = costs.measure_costs(server, 4, 5000)
    assert (found.step_ms, found.prefill_ms) == pytest.approx((16, 200))
    assert found.verify_cost == pytest.approx(4 * 0.5 / 16)


def test_a_refusal_names_its_cause(server):
    for url, cause in [(server, "answers 401.*VLLM_API_KEY"), ("file:///etc", "give --server as")]:
        with pytest.raises(ReplayError, match=cause):
            costs.measure_costs(url, 1, 10)
