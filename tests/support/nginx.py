"""Run a real nginx on loopback, with the shipped configuration."""

import contextlib
import http.client
import socket
import subprocess

from benchmarks.support.fleet_servers import free_port
from tests.support.processes import ROOT, wait_until

NGINX = ROOT / "build" / "nginx" / "usr" / "sbin" / "nginx"
KEYS = {"acme": "a" * 64, "42": "b" * 64}
_TEMPORARY = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")


@contextlib.contextmanager
def nginx(folder, engine_port):
    """Yield its port. It runs as one process, and writes only in `folder`."""
    port, site = free_port(), (ROOT / "deploy" / "nginx.conf").read_text()
    ours = {":8080;": f":{port};", ":8000;": f":{engine_port};", "/etc/nginx/": f"{folder}/"}
    for shipped, own in ours.items():
        assert site.count(shipped) == 1
        site = site.replace(shipped, own)
    keys = "".join(f'"Bearer {key}" {tenant};\n' for tenant, key in KEYS.items())
    (folder / "ngramd-tenants.map").write_text(keys)
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in _TEMPORARY)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}\n"
        f"http {{ access_log off; {paths}\n{site}}}"
    )

    def is_up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([NGINX, "-e", "stderr", "-c", folder / "nginx.conf"]) as server:
        try:
            wait_until(is_up)
            yield port
        finally:
            server.terminate()


def key_of(tenant):
    return ("Authorization", f"Bearer {KEYS[tenant]}")


def post(port, path, body, *headers):
    """Return the status and the answer. Unlike urllib, this can repeat a header."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as peer:
        peer.putrequest("POST", path)
        own = ("Content-Type", "application/json"), ("Content-Length", len(body))
        for name, value in (*own, *headers):
            peer.putheader(name, value)
        peer.endheaders(body)
        response = peer.getresponse()
        return response.status, response.read().decode()
