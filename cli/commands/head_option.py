"""The `--head` option of `vllm-config` and `tune`."""

import json
from typing import Any, Final

import click

from ngramd.cli.commands.parameters import parsed_by
from ngramd.integration.vllm.generations import UnsupportedVllmError
from ngramd.integration.vllm.refusals import check_head_settings


def _parse_head(text: str) -> dict[str, Any]:
    try:
        head = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not (isinstance(head, dict) and ("method" in head or "model" in head)):
        raise ValueError('expected a JSON object with a "method" or a "model"')
    try:
        check_head_settings(head)
    except UnsupportedVllmError as error:
        raise ValueError(str(error)) from None
    return head


head_option: Final = click.option(
    "--head",
    metavar="JSON",
    callback=parsed_by(_parse_head),
    help="Draft beside the MTP, EAGLE or other draft head of this --speculative-config.",
)
