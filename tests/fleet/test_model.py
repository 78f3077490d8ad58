"""The model's random sequences, on one daemon and on a fleet of three."""

import pytest

from tests.fleet.model import find_failures


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seeds", [8, pytest.param(500, marks=pytest.mark.long)])
def test_what_was_acknowledged_is_there_and_what_was_forgotten_or_expired_is_nowhere(seeds):
    failures = list(find_failures(range(seeds), at_once=4))
    assert not failures, "\n".join(failures)
