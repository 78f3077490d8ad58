"""The argument and the flags of every command that reads a log."""

import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import click

from ngramd.cli.commands.parameters import Command, GivenPath, parsed_by, stacked, warn_unused
from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.tokenizer import DEFAULT_TOKENIZER, Tokenizer
from ngramd.cli.output import note, progress_bar
from ngramd.integration.core.namespaces import scope_namespace
from ngramd.shm.namespaces import check_namespace

if TYPE_CHECKING:
    from ngramd.cli.logs.spool import Spool
    from ngramd.cli.logs.traces import Log

_BAD_RECORDS_SHOWN: Final = 10
_SHOWN_CHARS: Final = 200


def _check_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(f"{name[:40]!a} is not a text encoding, such as cp1252") from None


_parameters: Final = stacked(
    click.argument(
        "paths",
        metavar="LOG...",
        nargs=-1,
        required=True,
        type=GivenPath(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    ),
    click.option(
        "--tokenizer",
        show_default=DEFAULT_TOKENIZER,
        help="The tokenizer for a log of text: a hub name, a folder or a tokenizer.json.",
    ),
    click.option(
        "--chat-template",
        is_flag=True,
        help="Frame messages with the model's template, not ChatML.",
    ),
    click.option(
        "--prompt-field",
        metavar="FIELD",
        multiple=True,
        help="The prompt's field or column, such as q or call.input. Several are joined.",
    ),
    click.option("--response-field", metavar="FIELD", help="The response's field or column."),
    click.option("--messages-field", metavar="FIELD", help="The conversation's field or column."),
    click.option(
        "--select", metavar="JQ", help="A jq program that each record goes through first."
    ),
    click.option(
        "--strip-prompt/--no-strip-prompt",
        default=None,
        show_default="if most of a file's responses do",
        help="Take the prompt off each response that starts with it.",
    ),
    click.option(
        "--encoding",
        callback=parsed_by(_check_encoding),
        help="The file's encoding, if it is not UTF-8, UTF-16 or UTF-32.",
    ),
    click.option("--skip-bad", is_flag=True, help="Skip bad records, and count them."),
    click.option(
        "--max-requests",
        type=click.IntRange(1, 1 << 62),
        metavar="N",
        help="Read only the first N requests.",
    ),
)


def log_options(command: Command) -> Command:
    """Add LOG... and the flags for reading it. The command gets them all as `log`, a `Log`."""

    @functools.wraps(command)
    def with_log(**given: Any) -> None:
        from ngramd.cli.logs.fields import FieldNames  # These would slow `corpus list` down.
        from ngramd.cli.logs.traces import Log

        take = given.pop
        try:
            fields = FieldNames(
                take("prompt_field"), take("response_field"), take("messages_field"), take("select")
            )
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        log = Log(take("paths"), Tokenizer(take("tokenizer")), take("chat_template"), fields)
        log.encoding, log.requests_max = take("encoding"), take("max_requests")
        log.on_bad = functools.partial(_show_skipped, log) if take("skip_bad") else None
        log.namespace_field = take("namespace_field", None)
        log.strip_prompt = take("strip_prompt")
        command(log=log, **given)

    return _parameters(with_log)


@contextlib.contextmanager
def read_log(log: "Log", needs_text: bool) -> Iterator["Spool"]:
    """Read the whole log into a spool, so that a bad record is found before any work is done."""
    from ngramd.cli.logs.spool import spooled

    with contextlib.ExitStack() as resources:
        with progress_bar(f"reading {log.name}", items=log) as requests:
            spool = resources.enter_context(spooled(requests))
        for line in describe_reading(log):
            note(line)
        if spool.tenants == [None]:
            raise ReplayError(f"no record has a {log.namespace_field!r}, for --namespace-field")
        prompt, response = log.first_exchange or ("", "")
        note(f"first prompt ends: {prompt[-_SHOWN_CHARS:]!r}")
        note(f"first response: {response[:_SHOWN_CHARS]!r}")
        if not log.has_chats:
            warn_unused(["chat_template"], "the log holds no messages")
        if not (needs_text or log.tokenizer.is_loaded):
            warn_unused(["tokenizer"], "the log holds token ids")
        yield spool


def describe_reading(log: "Log") -> Iterator[str]:
    """Yield a line for each way in which the requests differ from the log. Read the log first."""
    if log.bad_records:
        yield f"skipped {log.bad_records} bad record(s)"
    if log.unanswered_records:
        yield f"left out {log.unanswered_records} failed or unanswered record(s)"
    if log.unknown_parts:
        kinds = ", ".join(repr(kind[:40]) for kind, _ in log.unknown_parts.most_common(5))
        yield f"left out {log.unknown_parts.total()} content part(s) of an unknown type: {kinds}"
    if log.stripper.stripped:
        yield (
            f"took the prompt off {log.stripper.stripped} response(s) that started with it "
            "(--no-strip-prompt keeps it)"
        )
    if log.stripper.kept:
        yield (
            f"{log.stripper.kept} response(s) start with their prompt, which counts as the model's "
            "output (--strip-prompt takes it off)"
        )


def warn_of_default_tokenizer(log: "Log") -> None:
    """Warn if text that goes into a daemon's namespace was encoded with the default tokenizer."""
    if log.tokenizer.is_loaded and not log.tokenizer.is_chosen:
        note(
            "Warning: the log's text is encoded with the default tokenizer, "
            f"{log.tokenizer.name}. An engine with another tokenizer will not draft from it. "
            "To share such an engine's namespace, run this again with --tokenizer MODEL."
        )


def scope_to_log(namespace: str, log: "Log") -> str:
    """Return the namespace as vLLM would name it for the log's tokenizer. Read the log first."""
    if not log.tokenizer.is_known:
        note("the log has only token ids: give --tokenizer to share the namespace with vLLM")
        return namespace
    try:
        scoped = scope_namespace(namespace, log.tokenizer.vocabulary())
        check_namespace(scoped)
    except ValueError as error:
        raise click.UsageError(f"with its tokenizer's digest, {error}") from None
    return scoped


def _show_skipped(log: "Log", message: str) -> None:
    if log.bad_records <= _BAD_RECORDS_SHOWN:
        note(f"skipping {message}")
