from ngramd.daemon.worker.loop import note_step
from ngramd.daemon.worker.state import Rhythm

MS = 1_000_000


def after_steps(*periods_ms):
    """Kernels that use no primitive also run as plain Python."""
    rhythm = Rhythm()
    now_ns = 1000 * MS
    note_step(rhythm, now_ns)
    for period_ms in periods_ms:
        now_ns += int(period_ms * MS)
        note_step(rhythm, now_ns)
    return (rhythm.wake_ns - now_ns) / MS, (rhythm.give_up_ns - now_ns) / MS


def test_a_steady_engine_is_expected_in_a_short_window_around_its_period():
    wake_ms, give_up_ms = after_steps(20, 20.2, 19.9)
    assert 18.5 < wake_ms < 19.9
    assert 20.2 < give_up_ms < 21.5


def test_one_slow_step_does_not_move_the_window():
    assert after_steps(20, 20, 90) == after_steps(20, 20, 20)


def test_a_second_call_in_one_forward_pass_is_not_a_step():
    wake_ms, give_up_ms = after_steps(0.1, 19.9, 0.1, 19.9, 0.1, 19.9)
    assert (wake_ms, give_up_ms) == after_steps(20, 20, 20)


def test_an_irregular_engine_is_not_expected():
    _, give_up_ms = after_steps(5, 20, 11)
    assert give_up_ms < 0
