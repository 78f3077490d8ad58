"""`ngramd vllm-config`."""

from typing import Any, Final

import click

from ngramd.cli.commands.drafter_flags import click_type, drafter_flags
from ngramd.cli.commands.head_option import head_option
from ngramd.cli.commands.parameters import DEFAULT_K, WORKERS, K, parsed_by, valid_name, warn_unused
from ngramd.cli.output import format_flags
from ngramd.integration.core.options import AUTO
from ngramd.integration.vllm import generations
from ngramd.integration.vllm.flags import (
    MIDDLEWARE,
    NAMESPACE_MIDDLEWARE,
    engine_arguments,
    hybrid_arguments,
)
from ngramd.integration.vllm.options import parse_options
from ngramd.shm.limits import ENGINE_K, MODES
from ngramd.shm.options import DRAFTERS, Choice, OptionKind, Probability

_NULL: Final = "null"
_NAMES: Final = ("name", "namespace", "base_namespace", "namespace_header", "engine_name")


class _NumberOr(click.ParamType):  # type: ignore[type-arg]
    """A number of the given click type, or one of a few words."""

    def __init__(self, number: Any, *words: str) -> None:
        self.name, self._number, self._words = number.name, number, words

    def get_metavar(self, *_arguments: Any, **_options: Any) -> str:
        return "|".join([self.name.removesuffix(" range").upper(), *self._words])

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value in self._words else self._number.convert(value, param, ctx)


def _adapter_type(kind: OptionKind) -> Any:
    if isinstance(kind, Choice):
        return click.Choice([*kind.choices, _NULL])
    return _NumberOr(click_type(kind), *([AUTO] if isinstance(kind, Probability) else []), _NULL)


@click.command("vllm-config")
@head_option
@click.option(
    "-k",
    type=K,
    show_default=f"{ENGINE_K}, or {DEFAULT_K} with no governor",
    help="The longest draft.",
)
@click.option("--name", callback=valid_name, help="Use the daemon of this name.")
@click.option(
    "--drafter",
    type=_adapter_type(Choice(tuple(DRAFTERS))),
    help="The drafter. By default suffix, or the one whose options are given.",
)
@click.option(
    "--namespace",
    help="Share responses among all of this engine's users, and with every engine on the daemon "
    "that gives this name. Give each deployment its own.",
)
@click.option(
    "--namespace-header",
    metavar="NAME",
    help="Take each request's namespace from this HTTP header, which your gateway must set. "
    "Responses are then shared only within a tenant.",
)
@click.option("--engine-name", help="The engine's label in metrics. By default the model's name.")
@click.option(
    "--mode",
    type=_adapter_type(Choice(MODES)),
    help="How the engine starts, by default on. `ngramd engine set` switches it.",
)
@click.option("--base-namespace", help="Also draft from this namespace, and never add to it.")
# --tree is accepted only so that its error can say why vLLM cannot use it.
@drafter_flags(with_defaults=False, type_of=_adapter_type, hidden=["tree"])
@click.option(
    "--deadline-ms",
    type=_NumberOr(click.FLOAT, _NULL),
    help="The longest that a step waits for its drafts. With null it waits for all.",
)
@click.option(
    "--workers",
    type=_NumberOr(WORKERS, _NULL),
    help="A private daemon's workers. By default they are sized to fit the engine.",
)
@click.option(
    "--require-daemon/--no-require-daemon",
    default=None,
    help="Refuse to start unless the daemon is running.",
)
@click.option(
    "--stream-ordered/--no-stream-ordered",
    default=None,
    help="On a GPU, from vLLM 0.34: draft without making the host wait. By default on.",
)
@click.option(
    "--predictions", is_flag=True, help="Make `vllm serve` use OpenAI's prediction field."
)
@click.option(
    "--vllm",
    "generation",
    metavar="VERSION",
    callback=parsed_by(generations.parse_version),
    help="The vLLM to print flags for. By default the one that is installed.",
)
def vllm_config(
    head: dict[str, Any] | None,
    k: int | None,
    predictions: bool,
    generation: generations.Generation | None,
    **options: Any,
) -> None:
    """Print the flags that make vLLM draft with ngramd."""
    if options["name"]:
        warn_unused(["workers"], "an engine with a --name starts no daemon")
    given = {
        option: None if value == _NULL and option not in _NAMES else value
        for option, value in options.items()
        if value is not None
    }
    try:
        generation = generation or generations.installed_generation()
        parsed = parse_options(given, k or DEFAULT_K, generation)
        if not (k or parsed.is_governed):  # The V2 runner then verifies even empty positions.
            k = DEFAULT_K
        if head:
            arguments = hybrid_arguments(generation, head, k, given)
        else:
            arguments = engine_arguments(generation, k or ENGINE_K, given)
    except (generations.UnsupportedVllmError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if predictions:
        drafter = parsed.draft.drafter
        if not DRAFTERS[drafter].takes_prediction:
            raise click.ClickException(f"the {drafter} drafter takes no --predictions")
        arguments["middleware"] = MIDDLEWARE
    flags = format_flags(arguments)
    if parsed.namespace_header:  # vLLM takes one class for each --middleware.
        flags += f" --middleware {NAMESPACE_MIDDLEWARE}"
    click.echo(flags)
