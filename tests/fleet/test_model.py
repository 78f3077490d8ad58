"""A few of the model's random sequences, on one daemon and on a fleet of three."""

from tests.fleet.model import find_failures


def test_what_was_acknowledged_is_there_and_what_was_forgotten_or_expired_is_nowhere():
    failures = list(find_failures(range(8), at_once=4))
    assert not failures, "\n".join(failures)
