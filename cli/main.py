"""The `ngramd` command group."""

import functools
import pkgutil
import signal
import sys
import threading
from typing import Any, Final

import click

from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.output import printable
from ngramd.shm import DaemonError

# Each command is imported on first use, so that `ngramd status` does not pay for the others.
_COMMANDS: Final = {
    "start": "start_stop:start",
    "stop": "start_stop:stop",
    "status": "status:status",
    "list": "list_daemons:list_daemons",
    "engine": "engine:engine",
    "corpus": "corpus:corpus",
    "replay": "replay:replay",
    "tune": "tune:tune",
    "demo": "replay:demo",
    "vllm-config": "vllm_config:vllm_config",
}
_END_SIGNALS: Final = (signal.SIGTERM, signal.SIGHUP)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return _with_variables(pkgutil.resolve_name(f"ngramd.cli.commands.{_COMMANDS[cmd_name]}"))

    def invoke(self, ctx: click.Context) -> Any:
        _unwind_on_signals(ctx)
        try:
            return super().invoke(ctx)
        except (DaemonError, ReplayError) as error:
            raise click.ClickException(printable(str(error))) from error
        except OSError as error:
            if error.filename is None:  # It names no path that the user could correct.
                raise
            raise click.ClickException(f"{str(error.filename)!a}: {error.strerror}") from error


def _unwind_on_signals(ctx: click.Context) -> None:
    """Unwind the stack on SIGTERM or SIGHUP, as on Ctrl-C, so that partial files are removed."""
    is_main = threading.current_thread() is threading.main_thread()
    for number in _END_SIGNALS:
        if is_main and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _frame: sys.exit(128 + number))
            ctx.call_on_close(functools.partial(signal.signal, number, signal.SIG_DFL))


def _with_variables(command: click.Command) -> click.Command:
    """Let NGRAMD_SOME_OPTION stand for --some-option, unless the option opts out."""
    for option in command.params:
        if isinstance(option, click.Option) and option.allow_from_autoenv:
            option.envvar = "NGRAMD_" + option.opts[0].lstrip("-").replace("-", "_").upper()
            option.show_envvar = True
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _with_variables(subcommand)
    return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="ngramd", message="ngramd %(version)s")
def main() -> None:
    """Draft tokens for speculative decoding, in a daemon beside the engine."""
