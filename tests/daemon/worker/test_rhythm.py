import random

import pytest

from ngramd.daemon.worker.rhythm import Rhythm, give_up_ns, note_answer, wake_ns

MS = 1_000_000


def step(rhythm, pause_ms):
    """Return the next window in ms. These kernels use no primitive, so they run as Python."""
    asked_ns = rhythm.last_answer_ns + int(pause_ms * MS)
    now_ns = asked_ns + MS // 10
    note_answer(rhythm, asked_ns, now_ns)
    return (wake_ns(rhythm) - now_ns) / MS, (give_up_ns(rhythm) - now_ns) / MS


def after_steps(*pauses_ms):
    rhythm = Rhythm()
    return [step(rhythm, pause_ms) for pause_ms in pauses_ms][-1]


def test_a_steady_engine_is_expected_in_a_short_window_around_its_pause():
    wake_ms, give_up_ms = after_steps(20, 20.2, 19.9, 20)
    assert 18.5 < wake_ms < 19.9
    assert 20.2 < give_up_ms < 21.5


def test_a_few_odd_steps_do_not_move_the_window():
    assert after_steps(20, 3, 20, 90, 20, 20, 60, 20) == after_steps(*[20] * 8)


def test_the_window_follows_a_lasting_change():
    assert after_steps(*[20] * 50, *[40] * 5) == after_steps(*[40] * 8)


def test_a_second_call_in_one_forward_pass_is_not_a_step():
    assert after_steps(*[20, 0.1] * 4) == after_steps(*[20] * 4)


def test_an_irregular_engine_is_not_expected():
    assert after_steps(5, 20, 11, 3, 8, 16, 5, 30) == (0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_slow_wake_ups_do_not_keep_a_worker_from_finding_the_rhythm(seed):
    rng, rhythm, window, caught = random.Random(seed), Rhythm(), (0, 0), 0
    for _ in range(200):
        pause_ms = rng.uniform(5, 5.2)
        is_awake = window[0] <= pause_ms <= window[1]
        caught += is_awake
        window = step(rhythm, pause_ms + (0 if is_awake else rng.uniform(0.1, 0.9)))
    assert caught >= 180


def test_a_window_takes_at_most_a_quarter_of_the_pause_and_a_timers_delay():
    rng, rhythm = random.Random(0), Rhythm()
    windows = [step(rhythm, rng.uniform(5, 7)) for _ in range(500)]
    assert 1 < max(give_up_ms - wake_ms for wake_ms, give_up_ms in windows) <= 7 / 4 + 0.075
