"""The `ngramd` command group."""

from typing import Any

import click

from ngramd.cli.corpus_commands import corpus
from ngramd.cli.daemon_commands import start, status, stop
from ngramd.cli.replay_commands import demo, replay
from ngramd.cli.terminal import printable
from ngramd.cli.tune_command import tune
from ngramd.cli.vllm_commands import vllm_config
from ngramd.integration.replay.errors import ReplayError
from ngramd.shm import DaemonError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (DaemonError, ReplayError) as error:
            raise click.ClickException(printable(str(error))) from error


def _with_variables(command: click.Command) -> click.Command:
    """Let NGRAMD_SOME_OPTION stand for --some-option, in every command that has it."""
    for option in command.params:
        if isinstance(option, click.Option):
            option.envvar = "NGRAMD_" + option.opts[0].lstrip("-").replace("-", "_").upper()
            option.show_envvar = True
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _with_variables(subcommand)
    return command


@click.group(
    cls=_Commands,
    commands=list(
        map(_with_variables, [start, stop, status, corpus, replay, tune, demo, vllm_config])
    ),
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="ngramd", message="ngramd %(version)s")
def main() -> None:
    """Draft tokens for speculative decoding, in a daemon beside the engine."""
