"""Sleep and wake without a lost wake-up.

The sleeper calls `announce_sleep`, looks for work once more, and calls `sleep` and `end_sleep`.
The waker publishes its work and calls `wake`. Each has a full fence between its store and its
load, so at least one sees the other's store.
"""

from ngramd.shm.native.atomics import add, full_fence, load_acquire, store_release
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import futex_wait, futex_wake, sched_getcpu
from ngramd.shm.native.memory import address_of
from ngramd.shm.wire.layout import WAKEUPS_OFFSET, Doorbell


@kernel
def announce_sleep(doorbell: Doorbell) -> int:
    """Return the wake-up count to pass to `sleep`. Only the doorbell's sleeper may call."""
    wakeups_seen: int = load_acquire(doorbell, "wakeups")
    store_release(doorbell, "sleeps", (doorbell.sleeps + 2) | 1)
    full_fence()  # Paired with the fence in `wake`.
    return wakeups_seen


@kernel
def sleep(doorbell: Doorbell, wakeups_seen: int, timeout_ns: int) -> None:
    """Sleep until woken or timed out. Return at once if woken since `announce_sleep`."""
    futex_wait(address_of(doorbell) + WAKEUPS_OFFSET, wakeups_seen, timeout_ns)


@kernel
def end_sleep(doorbell: Doorbell) -> None:
    store_release(doorbell, "sleeps", doorbell.sleeps & ~1)


@kernel
def wake(doorbell: Doorbell, sleep_woken: int) -> int:
    """Wake the sleeper if it sleeps, and return the `sleep_woken` for the next call.

    A sleeper takes a while to wake, and `sleep_woken` limits us to one system call per sleep.
    """
    full_fence()  # Paired with the fence in `announce_sleep`.
    sleeps: int = load_acquire(doorbell, "sleeps")
    if sleeps & 1 and sleeps != sleep_woken:
        add(doorbell, "wakeups", 1)
        futex_wake(address_of(doorbell) + WAKEUPS_OFFSET)
    return sleeps


@kernel
def note_cpu(doorbell: Doorbell) -> int:
    """Tell the peers where the sleeper runs, so that they don't spin on its core."""
    cpu: int = sched_getcpu()
    if doorbell.cpu != cpu:  # A needless store would take the cache line from its readers.
        store_release(doorbell, "cpu", cpu)
    return cpu
