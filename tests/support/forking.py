"""Start daemons and `ngramd` commands as forks of a server that has already compiled them.

A new interpreter takes over a second to import numba and load the compiled code, and a fork takes
milliseconds. The forks are real processes, and children of whoever asks for them.
"""

import atexit
import contextlib
import ctypes
import gc
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from ngramd.shm import PrivateDaemon
from ngramd.shm.admin import launch

_PR_SET_CHILD_SUBREAPER = 36
_DAEMON = [sys.executable, "-c", launch._RUN_MODULE, "ngramd.daemon"]
_COMMAND = [sys.executable, "-m", "ngramd.cli"]
_SCRIPT = [sys.executable, "-X", "fork", "-c"]  # Python itself ignores an unknown -X option.
# A process reads these only once it runs. Any other could change how Python starts.
_READ_LATE = ("NGRAMD_", "PYTEST_", "OPENBLAS_")

REAL_POPEN = subprocess.Popen
server = None


class ForkingPopen(subprocess.Popen):
    """Forks ngramd's own programs if they need no special environment, and runs others as usual."""

    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        pipes, starts_session = rest[3:9], rest[14]
        program = [] if isinstance(args, str) else list(map(str, args))
        variables, expected = dict(os.environ if env is None else env), server.variables
        if program[:4] == _DAEMON:
            expected = expected | {"PYTHONPATH": variables["PYTHONPATH"]}
        is_ours = program[:4] == _DAEMON or program[:3] == _COMMAND or program[:4] == _SCRIPT
        is_alike = _read_early(variables) == _read_early(expected)
        if not (is_ours and is_alike and _read_namespaces() == server.namespaces):
            super()._execute_child(
                args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest
            )
            return
        streams = [own if fd == -1 else fd for own, fd in enumerate((pipes[0], pipes[3], pipes[5]))]
        self.pid = server.fork((program, variables, cwd or os.getcwd(), starts_session), streams)
        self._child_created = True
        self._close_pipe_fds(*pipes)


class _Server:
    """The handle on a fork server, which is started when it is first needed."""

    def __init__(self, connection=None):
        self.variables, self.namespaces, self.process = dict(os.environ), _read_namespaces(), None
        self._connection, self._lock = connection, threading.Lock()

    def fork(self, request, streams):
        with self._lock:
            if self._connection is None:
                self._start()
            # The server forks twice, so the new process is an orphan, which this one adopts.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
            try:
                socket.send_fds(self._connection, [pickle.dumps(request)], streams)
                return int(self._connection.recv(100))
            finally:
                ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0)

    def close(self):
        if self.process:
            self._connection.close()
            self.process.wait()

    def _start(self):
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = REAL_POPEN(
                [sys.executable, "-c", f"import {__name__}; {__name__}.main({theirs.fileno()})"],
                cwd=Path(__file__).parents[2],
                env=self.variables | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        self._connection.recv(100)  # Until it is ready, this process should adopt no orphans.


@contextlib.contextmanager
def forking():
    """Replace `subprocess.Popen` in this process."""
    global server
    with contextlib.closing(_Server()) as server:
        subprocess.Popen = ForkingPopen
        try:
            yield
        finally:
            subprocess.Popen = REAL_POPEN


@contextlib.contextmanager
def restoring_variables():
    """Undo changes to the environment. While it differs from the server's, nothing is forked."""
    before = dict(os.environ)
    try:
        yield
    finally:  # `mock.patch.dict` would empty it for a moment, under threads that read it.
        for variable in os.environ.keys() - before.keys():
            del os.environ[variable]
        os.environ.update(before.items() - os.environ.items())


def _read_early(variables):
    return {name: value for name, value in variables.items() if not name.startswith(_READ_LATE)}


def _read_namespaces():
    """A fork has the server's network and mounts, so a thread that has left them cannot use it."""
    return [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("net", "mnt")]


def main(descriptor):
    import ngramd.daemon.fleet.redis_log  # noqa: F401
    from ngramd.cli.main import main as commands
    from ngramd.daemon.supervisor import supervisor

    # For those that `replay` and `tune` start, since mapping the default size takes a while.
    PrivateDaemon.__init__.__kwdefaults__["corpus_bytes"] = 32 << 20
    for name in commands.list_commands(None):
        commands.get_command(None, name)
    supervisor.compile_unpack()
    supervisor.compile_loop()
    supervisor.compile_entries()
    supervisor.compile_editor()
    supervisor.compile_readers()
    gc.freeze()  # Or each fork would copy every page that holds an object.
    connection = socket.socket(fileno=descriptor)
    connection.send(b"ready")
    program = _serve(connection)
    starts_a_daemon = program[3] in ("replay", "tune", "demo") or "--detach" in program
    if program[:3] == _COMMAND and starts_a_daemon:
        program = _start_own_server() or program
    sys.orig_argv, sys.argv = program, program[2:]
    if program[:4] == _SCRIPT:
        sys.argv = ["-c", *program[5:]]
        exec(program[4], {"__name__": "__main__"})
        return
    sys.path.remove("")
    try:
        module = program[2] if program[:3] == _COMMAND else program[3]
        runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int):
            _exit_quickly(stop.code)
        raise
    _exit_quickly(0)


def _exit_quickly(code):
    """Skip the interpreter's teardown, which would copy every page that the fork shares."""
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(code)


def _serve(connection):
    """Return a request's command line in the process that is to run it, and never in the server."""
    while (message := socket.recv_fds(connection, 1 << 20, 3))[0]:
        request, streams = message[:2]
        if {"tune", "--report"} & set(pickle.loads(request)[0]):  # These take seconds to import.
            import ngramd.cli.report.page
            import ngramd.cli.tune.vllm_suffix.proposer  # noqa: F401
        reading, writing = os.pipe()
        if (middle := os.fork()) == 0:
            middle = os.getpid()
            if pid := os.fork():
                os.write(writing, b"%d" % pid)
                os._exit(0)
            connection.close()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            for descriptor in (*streams, reading, writing):
                os.close(descriptor)
            while os.getppid() == middle:
                time.sleep(0.001)
            return _enter(*pickle.loads(request))
        os.waitpid(middle, 0)
        connection.send(os.read(reading, 100))
        for descriptor in (*streams, reading, writing):
            os.close(descriptor)
    os._exit(0)


def _enter(program, variables, folder, starts_session):
    if starts_session:
        os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    # The old ones remember whether their files could seek.
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
    return program


def _start_own_server():
    """Let a command fork its daemons too. Return None in the command, and a daemon's line in it."""
    global server
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        theirs.close()
        server, subprocess.Popen = _Server(ours), ForkingPopen
        return None
    ours.close()
    for number in range(3):  # Whoever reads the command's output must not wait for this process.
        os.dup2(os.open(os.devnull, os.O_RDWR), number)
    return _serve(theirs)
