"""Run a random sequence of commands and faults on real daemons, and check them against a model.

The model has no code of the product's. After a sequence, everything that was acknowledged must be
there, and nothing that is forgotten, expired or refused may be in any memory, file or log.

    python -m tests.fleet.model FIRST STOP    # These seeds: odd ones run on a fleet of three.
"""

import contextlib
import dataclasses
import os
import random
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import redis

from benchmarks.support.fleet_servers import Valkey, leave_the_network
from ngramd.shm import DaemonError
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.control import find_problems, read_status, stop_daemon
from ngramd.shm.admin.corpus import forget_namespace
from ngramd.shm.admin.launch import launch
from ngramd.shm.segment.file import remove_if_dead
from tests.support.corpus import SECRET_TOKENS, add, files_of, held, load
from tests.support.disks import mounted_disk
from tests.support.forking import forking
from tests.support.memory import all_memory_of, pairs_in
from tests.support.processes import unique_name, wait_until

STEPS = 24
NAMESPACES = ["a", "a/ada@0123456789abcdef", "/a", "b", "b/bob", "c"]
SIZES = [1 << 20, 4 << 20]
RETENTIONS_S = [None, 30, 50]  # Both are erased every half second.
TOKENS_MAX = 256  # A response has fewer tokens, which count up from a multiple of this.
EARLY_S = 3  # The model stops requiring a response this long before it expires.


@dataclasses.dataclass(eq=False)
class Response:
    number: int
    namespace: str
    length: int
    began_s: tuple = (0, 0)  # It began between these two times.
    in_memory: set = dataclasses.field(default_factory=set)  # The hosts that must have it,
    on_disk: set = dataclasses.field(default_factory=set)  # and those that must after a kill.
    is_import: bool = False
    is_pinned: bool = False
    may_be_pinned: bool = False
    is_gone: bool = False
    may_miss_the_log: bool = False

    @property
    def text(self):
        first = SECRET_TOKENS.start + self.number * TOKENS_MAX
        return self.namespace, list(range(first, first + self.length))

    def release(self):
        self.in_memory.clear()
        self.on_disk.clear()
        self.is_pinned = False


@dataclasses.dataclass(eq=False)
class Host:
    config: DaemonConfig
    disk: object
    log: Path
    process: object = None
    unrecorded: list = dataclasses.field(default_factory=list)  # Forgotten, but not on its disk.


def tenant_of(namespace):
    return namespace.strip("/")[0]


def numbers_in(blobs):
    """Return the numbers of the responses of which two successive tokens are there."""
    firsts = (first for first, second in pairs_in(blobs) if second == first + 1)
    return {(first - SECRET_TOKENS.start) // TOKENS_MAX for first in firsts}


class World:
    def __init__(self, seed, folder, resources):
        self.rng, self.folder = random.Random(seed), folder
        self.responses, self.hosts, self.history, self.forgotten = [], [], [], set()
        self.valkey, self.is_log_down, self.floods = None, False, 0
        if seed % 2:
            self.valkey = Valkey("--dir", str(folder))
            resources.callback(self.valkey.close)
        retention_s = self.rng.choice(RETENTIONS_S)
        for number in range(3 if self.valkey else 1):
            disk = resources.enter_context(mounted_disk(folder / f"disk-{number}"))
            config = DaemonConfig(
                unique_name(),
                workers=1,
                owner_pid=os.getpid(),
                corpus_bytes=self.rng.choice(SIZES),
                state_dir=str(disk.state_dir),
                snapshot_interval_s=self.rng.choice([1, 1000]),
                retention_s=retention_s,
                fleet=self.valkey and self.valkey.url,
            )
            self.hosts.append(host := Host(config, disk, folder / f"{number}.log"))
            resources.callback(self.kill, host)
            self.start(host)

    def run(self):
        steps = [self.store] * 3 + [self.import_new] * 2 + [self.import_again, self.forget] * 2
        steps += [self.pin, self.expire, self.flood, self.restart, self.stop, self.kill]
        steps += [self.break_disk] + [self.break_log, self.settle] * bool(self.valkey)
        for _ in range(STEPS):
            host = self.rng.choice(self.hosts)
            if host.disk.is_broken and self.rng.random() < 0.3:
                step = self.repair_disk
            elif self.is_log_down and self.rng.random() < 0.25:
                step = self.repair_log
            else:
                step = self.rng.choice(steps) if host.process else self.restart
            self.history.append(f"{step.__name__} on {self.hosts.index(host)}")
            step(host)
            self.age()
        self.check_the_end()

    # The steps.

    def store(self, host):
        response, before_s = self.new_response(), time.time()
        add(host.config.name, response.text)
        response.began_s = before_s, time.time()
        response.in_memory.add(host)

    def import_new(self, host):
        self.load(host, self.new_response(), pin=False)

    def pin(self, host):
        self.load(host, self.new_response(), pin=True)

    def expire(self, host):
        age_s = (host.config.retention_s or 40) - self.rng.choice([0.5, 2, 15])
        self.load(host, self.new_response(), pin=False, age_s=age_s)

    def import_again(self, host):
        if imported := [one for one in self.responses if one.is_import]:
            self.load(host, self.rng.choice(imported), pin=self.rng.random() < 0.5)

    def flood(self, host):
        """Store more than the smaller corpus holds, so that blocks are evicted and moved."""
        self.floods += 1
        texts = np.random.default_rng(self.floods).integers(1000, 50_000, (50, 1000))
        add(host.config.name, *(("flood", text) for text in texts.tolist()))

    def forget(self, host):
        tenant = self.rng.choice("abc")
        covered = [one for one in self.responses if tenant_of(one.namespace) == tenant]
        self.history[-1] += f": {tenant}"
        self.forgotten.add(tenant)
        try:
            forget_namespace(host.config.name, tenant, recursive=True)
            copies = files_of(host.disk.state_dir)
        except DaemonError as error:
            self.history[-1] += f", {error}"
            if not (host.disk.is_broken or self.valkey):
                raise
            host.unrecorded += [] if "after a restart too" in str(error) else covered
            copies = []
        else:
            copies += all_memory_of(host.config.name)
        for response in covered:
            response.release()
            response.is_gone = True
        assert not [one for one in held(host.config.name) if tenant_of(one[0]) == tenant]
        if not self.valkey:  # Another host may yet send some, which are then dropped at once.
            assert not numbers_in(copies) & {one.number for one in covered}

    def stop(self, host):
        try:
            stop_daemon(host.config.name)
        except DaemonError:
            assert host.disk.is_broken
        else:
            self.note_save(host)
        self.note_end(host)

    def kill(self, host):
        if host.process:
            host.process.kill()
            self.note_end(host)

    def restart(self, host):
        """Restart, perhaps with other settings. A fleet's hosts keep their common retention."""
        if host.process:
            self.stop(host)
        if self.rng.random() < 0.5:
            self.start(host)
            return
        former, snapshot = host.config, host.disk.state_dir / "corpus.snapshot"
        before = snapshot.exists() and snapshot.read_bytes()
        host.config = new = dataclasses.replace(
            former,
            corpus_bytes=self.rng.choice(SIZES),
            retention_s=former.retention_s if self.valkey else self.rng.choice(RETENTIONS_S),
            discard_excess=self.rng.random() < 0.3,
        )
        self.history[-1] += f": {new.corpus_bytes}, {new.retention_s}, {new.discard_excess}"
        is_shorter = (new.retention_s or 1e9) < (former.retention_s or 1e9)
        is_smaller = new.corpus_bytes < former.corpus_bytes
        self.age(former.retention_s)
        overdue = self.expired(new.retention_s)
        try:
            self.start(host)
        except DaemonError as error:
            may_be_refused = (is_shorter or is_smaller) and not new.discard_excess
            if not (may_be_refused and "--discard-excess" in str(error)):
                raise
            assert snapshot.read_bytes() == before
            host.config = former
            self.start(host)
            return
        host.config = dataclasses.replace(new, discard_excess=False)
        if not new.discard_excess:
            assert not any(one.on_disk and not one.may_be_pinned for one in overdue)
            if is_smaller and not self.valkey:
                assert read_status(new.name).corpus.evicted_responses == 0

    def break_disk(self, host):
        if not host.disk.is_broken:
            self.rng.choice([host.disk.fill, host.disk.fill, host.disk.make_read_only])()

    def repair_disk(self, host):
        host.disk.repair()

    def break_log(self, _host):
        """Stop the server. It comes back with all that it had, an older dump, or nothing."""
        if not self.is_log_down:
            self.is_log_whole = self.rng.random() < 0.5
            self.history[-1] += f": {self.is_log_whole}"
            if self.is_log_whole:
                with self.connect() as client:
                    client.shutdown(save=True)
            elif self.rng.random() < 0.3:
                (self.folder / "dump.rdb").unlink(missing_ok=True)
            self.valkey.close()
            self.is_log_down = True

    def repair_log(self, _host):
        for response in self.responses:
            response.may_miss_the_log |= not self.is_log_whole
        self.valkey.start()
        self.is_log_down = False

    def settle(self, _host):
        """Let the running hosts catch up, and take a dump that a later outage may go back to."""
        if not self.is_log_down:
            since_s = time.time()
            for name in (host.config.name for host in self.hosts if host.process):
                wait_until(lambda: time.time() - read_status(name).fleet.lag_s > since_s, 60)  # noqa: B023
            with self.connect() as client:
                client.save()

    # The model.

    def new_response(self):
        length = self.rng.choice([3, 20, 70, TOKENS_MAX - 1])
        self.responses.append(Response(len(self.responses), self.rng.choice(NAMESPACES), length))
        self.history[-1] += f": {len(self.responses) - 1} in {self.responses[-1].namespace}"
        return self.responses[-1]

    def load(self, host, response, pin, age_s=0):
        """Import as `corpus import` of a log does, which gives the same log the same ids."""
        is_first, response.is_import, before_s = not response.is_import, True, time.time()
        try:
            imported = load(host.config.name, [response.text], age_s, pin=pin, restore=not age_s)
        except DaemonError:
            assert host.disk.is_broken
            response.is_gone |= is_first
            self.history[-1] += ", refused"
            return
        self.history[-1] += f", {response.number}, pin={pin}: {imported}"
        self.note_save(host)
        if imported.forgotten or imported.expired:
            response.is_gone = True
            return
        earliest_s = before_s - age_s - 0.01 if imported.responses else response.began_s[0]
        response.began_s = earliest_s, time.time() - age_s
        response.is_gone = False
        response.may_be_pinned |= pin
        for other in self.hosts:
            other.unrecorded = [one for one in other.unrecorded if one is not response]
        # In a fleet, a forget that this host has not heard of yet may cover its copy.
        is_older = age_s or not imported.responses
        if not (is_older and self.valkey and tenant_of(response.namespace) in self.forgotten):
            response.is_pinned |= pin
            response.in_memory.add(host)
            response.on_disk.add(host)

    def start(self, host):
        if host.disk.is_broken:  # A folder that is read-only is refused, and a full one is not.
            host.disk.repair()
            host.disk.fill()
        with host.log.open("a") as log:
            host.process = launch(host.config, log)

    def note_save(self, host):
        for response in self.responses:
            if host in response.in_memory:
                response.on_disk.add(host)

    def note_end(self, host):
        host.process.wait(30)
        wait_until(lambda: remove_if_dead(host.config.name))
        host.process = None
        for response in self.responses:
            if host not in response.on_disk:
                response.in_memory.discard(host)
        for response in host.unrecorded:  # The command failed, and said that it must be repeated.
            response.is_gone = False
        host.unrecorded = []

    def expired(self, retention_s, early_s=0):
        until_s = time.time() + early_s - (retention_s or 1e9)
        return [one for one in self.responses if one.began_s[early_s == 0] < until_s]

    def age(self, retention_s=None):
        for response in self.expired(retention_s or self.hosts[0].config.retention_s, EARLY_S):
            if not response.is_pinned:
                response.release()

    def connect(self):
        return redis.Redis("127.0.0.1", self.valkey.port, retry=None)

    # The checks.

    def check_the_end(self):
        self.history.append("the end")
        if self.is_log_down:
            self.repair_log(None)
        for host in self.hosts:
            host.disk.repair()
            if not host.process:
                self.start(host)
        retention_s = self.hosts[0].config.retention_s
        expired = [one for one in self.expired(retention_s) if not one.may_be_pinned]
        gone = {one.number for one in self.responses if one.is_gone or one in expired}
        faults = []

        def is_right():
            faults[:] = self.find_missing() or self.find_left(gone)
            return not faults or time.sleep(0.5)

        with contextlib.suppress(AssertionError):
            wait_until(is_right, 25)
        assert not faults, faults

    def find_missing(self):
        faults = []
        for number, host in enumerate(self.hosts):
            texts = [one for one in held(host.config.name) if one[0] != "flood"]
            self.age()
            for one in self.responses:
                is_shared = one.in_memory and (one.is_pinned or not one.may_miss_the_log)
                if texts.count(one.text) > 1:
                    faults.append(f"host {number} has {one.number} twice")
                elif one.text not in texts and (host in one.in_memory or is_shared):
                    faults.append(f"host {number} lacks {one.number}")
            faults += [f"host {number}: {one}" for one in find_problems(host.config.name)]
        return faults

    def find_left(self, gone):
        locations = {}
        for number, host in enumerate(self.hosts):
            locations[f"folder {number}"] = files_of(host.disk.state_dir)
            locations[f"memory {number}"] = all_memory_of(host.config.name)
        if self.valkey:
            with self.connect() as client:
                entries = (entry for key in client.keys("*") for entry in client.xrange(key))
                locations["the log"] = [fields[b"data"] for _, fields in entries]
        found = {where: numbers_in(blobs) for where, blobs in locations.items()}
        faults = [f"{where} has {one & gone}" for where, one in found.items() if one & gone]
        self.age()
        for number, host in enumerate(self.hosts):
            expected = {one.number for one in self.responses if host in one.in_memory}
            if not expected <= found[f"memory {number}"]:
                faults.append(f"the search misses what host {number} has, so it shows nothing")
        return faults


def run_sequence(seed):
    """Run one sequence. A failure's `AssertionError` has the steps so far and the daemons' logs."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as resources:
        world = World(seed, Path(folder), resources)
        try:
            world.run()
        except Exception as error:
            logs = [host.log.read_text()[-3000:] for host in world.hosts]
            raise AssertionError("\n".join([f"seed {seed}", *world.history, *logs])) from error


def find_failures(seeds, at_once):
    """Sequences mostly wait, so several run together. Yield what each one that fails says."""

    def attempt(seed):
        try:
            run_sequence(seed)
        except Exception:
            return traceback.format_exc()
        return None

    with ThreadPoolExecutor(at_once) as pool:
        yield from filter(None, pool.map(attempt, seeds))


if __name__ == "__main__":
    leave_the_network()
    chosen, failed = range(*map(int, sys.argv[1:])), 0
    with forking():
        for failed, failure in enumerate(find_failures(chosen, at_once=8), 1):  # noqa: B007
            print(failure, flush=True)
    print(f"{len(chosen) - failed} passed, {failed} failed")
    sys.exit(failed > 0)
