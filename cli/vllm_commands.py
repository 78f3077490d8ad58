"""`ngramd vllm-config`."""

import json
import shlex
from typing import Any

import click

from ngramd.cli.drafter_flags import drafter_flags
from ngramd.cli.parameters import DEFAULT_K, WORKERS, K, parse_name, parsed_by
from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import UnsupportedVllmError, installed_generation
from ngramd.shm.options import DRAFTERS


@click.command("vllm-config")
@click.option("-k", type=K, default=DEFAULT_K, help="The longest draft.")
@click.option("--name", callback=parsed_by(parse_name), help="Use the running daemon of this name.")
@click.option(
    "--drafter",
    type=click.Choice(list(DRAFTERS)),
    help="By default suffix, or the one whose options are given.",
)
@click.option("--namespace", help="Share responses with the engines that name the same one.")
@drafter_flags(with_defaults=False)
@click.option("--deadline-ms", type=float, help="The longest that a step waits for its drafts.")
@click.option("--workers", type=WORKERS, help="For a private daemon. By default to fit its engine.")
def vllm_config(k: int, **options: Any) -> None:
    """Print the flags that make the installed vLLM draft with ngramd."""
    given = {option: value for option, value in options.items() if value is not None}
    try:
        arguments = engine_arguments(installed_generation(), k, given)
    except (UnsupportedVllmError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    flags = [
        (f"--{name.replace('_', '-')}", json.dumps(value)) for name, value in arguments.items()
    ]
    click.echo(" ".join(map(shlex.join, flags)))
