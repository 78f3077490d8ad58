"""Start `sglang serve` as the manual does, and question it. This runs in the rig's own network."""

import contextlib
import json
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

from ngramd.integration.core.engine import VOUCHED_KEY
from tests.real_sglang import plans
from tests.real_sglang.engine import NOVEL_PROMPT, SALTS, TOKENS
from tests.real_sglang.rig import MODEL, ON_A_CPU
from tests.support.processes import wait_until

ADMIN_KEY = "for-this-test"
AS_ADA = {"ngramd_namespace": "ada", VOUCHED_KEY: "ada"}  # Only the header should count.


def ask(path, body=None, tenant=None):
    data = body and json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
    headers |= {"X-Tenant": tenant} if tenant else {}
    request = urllib.request.Request(f"http://127.0.0.1:30000{path}", data, headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)
    except urllib.error.HTTPError as error:
        return json.load(error)


def steps_of(tenant, custom_params=AS_ADA, n=1, **keys):
    sampling = {"temperature": 0, "max_new_tokens": TOKENS, "custom_params": custom_params, "n": n}
    answer = ask("/generate", {"text": NOVEL_PROMPT, "sampling_params": sampling} | keys, tenant)
    answers = answer if isinstance(answer, list) else [answer]
    return max(one["meta_info"]["spec_verify_ct"] for one in answers)


def question(server):
    def is_up():
        assert server.poll() is None
        with contextlib.suppress(OSError):
            return ask("/model_info")

    wait_until(is_up, timeout_s=900)
    body = {"model": MODEL, "prompt": NOVEL_PROMPT, "temperature": 0, "max_tokens": TOKENS}
    ask("/v1/completions", body, "ada")
    keys = ("cache_salt", "extra_key")
    for key in keys:
        ask("/v1/completions", body | {key: SALTS[0]}, "keyed")
    return {
        "steps": {tenant: steps_of(tenant) for tenant in ("ada", "bob")},
        "steps in batches": [steps_of("ada", text=[NOVEL_PROMPT] * 2), steps_of("ada", n=2)],
        "steps with no header": steps_of(None),
        "steps after opting out": steps_of("ada", {"ngramd_namespace": ""}),
        "steps by key": [[steps_of("keyed", **{key: salt}) for salt in SALTS] for key in keys],
        "steps with no key": steps_of("keyed"),
        "widths": sorted(set(plans.read_widths()[0])),
        "algorithm": ask("/server_info")["speculative_algorithm"],
        "external corpus": str(ask("/add_external_corpus", {"documents": ["one two"]})),
    }


def main():
    command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", MODEL]
    command += ["--speculative-algorithm", "NGRAMD", "--dtype=float32", "--max-total-tokens=2048"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in ON_A_CPU.items()]
    with subprocess.Popen([*command, f"--admin-api-key={ADMIN_KEY}"]) as server:
        try:
            print("\nfound:", json.dumps(question(server)), flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
