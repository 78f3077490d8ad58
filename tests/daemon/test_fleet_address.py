"""A fleet's URL, and what is shown of it."""

import sys

import pytest

from ngramd.daemon.fleet.address import FleetAddress
from ngramd.shm import DaemonError, PrivateDaemon


@pytest.mark.parametrize(
    ("url", "shown", "name"),
    [
        ("redis://cache", "redis://cache", "default"),
        ("REDIS://:hunter2@cache:6380/2#eu-1\n", "redis://cache:6380/2#eu-1", "eu-1"),
        ("valkeys://me:hun@ter2@[::1]:1?ssl_ca_certs=/ca", "valkeys://[::1]:1", "default"),
        ("unix:///run/v.sock?password=hunter2", "unix:///run/v.sock", "default"),
        ("ray://auto#job", "ray://auto#job", "job"),
    ],
)
def test_what_is_shown_has_no_credentials(url, shown, name):
    address = FleetAddress.parse(url)
    assert (address.shown, address.name) == (shown, name)
    assert "ter2" not in repr(address) + address.without_secrets(url)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "must start with one of redis://"),
        ("cache:6379", "must start with one of redis://"),
        ("http://:hunter2@cache", "must start with one of redis://"),
        ("redis://", "needs a host"),
        ("redis://:hunter2#x@cache", "percent-encoded"),
        ("redis://me:12/hunter2@cache", "percent-encoded"),
        ("redis://me:12?hunter2@cache", "percent-encoded"),
        ("redis://me:12#hunter2@cache", "percent-encoded"),
        ("redis://:[hunter2@cache", "percent-encoded"),
        ("rediss://cache?ssl_ca_certs=ca.pem", "absolute path"),
        ("unix://run/v.sock", "unix:///path"),
        ("ray://:hunter2@head", "give Ray as"),
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        FleetAddress.parse(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("package", ["redis", "ray"])
def test_a_missing_extra_names_its_install_line(package, tmp_path, monkeypatch, new_interpreters):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{package!r}] = None")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(DaemonError, match=rf"pip install 'ngramd\[{package}\]'"):
        PrivateDaemon(1, fleet=f"{package}://127.0.0.1:1")
