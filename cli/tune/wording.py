"""Word the advice as sentences, tables and JSON, for the terminal and the report."""

import secrets
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from ngramd.cli.output import format_flags, format_table, printable
from ngramd.cli.tune.advice import WAIT_GAIN_MIN, Advice, Estimate
from ngramd.cli.tune.costs import Costs
from ngramd.cli.tune.survey import Survey, compare_with_tree
from ngramd.cli.tune.trials import TenantGain
from ngramd.integration.vllm.flags import hybrid_arguments
from ngramd.integration.vllm.generations import Generation

_TENANTS_SHOWN: Final = 20
_LINE_CHARS: Final = 100
_HEADS: Final = (
    "A draft head (MTP, EAGLE) usually beats ngramd alone on chat. --head gives the flags for both."
)


class Sharing(NamedTuple):
    """Who would share responses under the advised settings, and in which namespace.

    All engines on a host meet in one daemon, so no two deployments may get the same name.
    """

    name: str
    has_tenants: bool  # Each request then names its own namespace, which starts with `name`.

    @classmethod
    def choose(cls, given_name: str | None, has_tenants: bool) -> "Sharing":
        return cls(given_name or f"app-{secrets.token_hex(6)}", has_tenants)

    @property
    def engine_namespace(self) -> str | None:
        """An engine with tenants has no namespace, so a request that names none shares nothing."""
        return None if self.has_tenants else self.name

    def describe(self) -> str:
        if self.has_tenants:
            return (
                f"Your gateway must set `ngramd_namespace` on each request, to {self.name}-TENANT."
            )
        return (
            "All users of these flags share responses: give them to one deployment, or tune with "
            "--no-corpus."
        )


class Table(NamedTuple):
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class Flags(NamedTuple):
    flags: str


Part: TypeAlias = str | Table | Flags


def summarize(advice: list[Advice], sharing: Sharing, assumed: list[str]) -> list[Part]:
    """Return five lines for an engine, and for the next one only what differs. Flags come last."""
    parts: list[Part] = []
    for each in advice:
        best = each.best()
        cautions = [_caution(best, sharing)] if best.pays else []
        sentences = _verdict(each), _basis(each.costs, assumed), *cautions, _HEADS
        parts += [sentence for sentence in sentences if sentence not in parts]
        if best.pays:
            parts.append(Flags(_flags(best, sharing)))
    return parts


def advise_hybrid(advice: Advice, head: dict[str, Any], sharing: Sharing) -> list[Part]:
    """Return the advice for an engine with a draft head, whose gain no log can show."""
    alone = advice.best_among(lambda drafter: drafter.is_governed)
    namespace = sharing.engine_namespace if alone.drafter.has_corpus else None
    options = {"namespace": namespace} if namespace else {}
    return [
        f"On {advice.engine} {advice.versions}, keep your draft head, and add ngramd beside it.",
        f"ngramd alone would give about {alone.speedup:.2f}x. A head usually beats that on chat.",
        "A log cannot show what it adds to your head. `ngramd status` will, in shadow mode too.",
        _caution(alone, sharing),
        Flags(format_flags(hybrid_arguments(Generation.V2, head, None, options))),
    ]


def _verdict(advice: Advice) -> str:
    best, engine = advice.best(), f"{advice.engine} {advice.versions}"
    gain = f"about {best.speedup:.2f}x"
    if not best.pays:
        return f"On {engine}, speculation won't pay on this traffic: the best gain is {gain}."
    speed = f"{best.tokens_per_second:,.0f} tokens per second"
    return f"On {engine}, use {best.drafter.label}: {gain}, or {speed}."


def _basis(costs: Costs, assumed: list[str]) -> str:
    if not assumed:
        return f"That is an estimate, for {costs.flags()}."
    return (
        f"That is an estimate, for a concurrency of {costs.concurrency} and assumed costs. "
        "--server URL measures them."
    )


def _caution(estimate: Estimate, sharing: Sharing) -> str:
    drafter = estimate.drafter
    if not drafter.is_governed:
        limit = f"These flags lose speed past a verify cost of {estimate.break_even_cost:.2f}."
        return "All users share responses: see --no-corpus. " * drafter.has_corpus + limit
    if drafter.has_corpus:
        return sharing.describe()
    return "The governor verifies less as the load rises, so these flags need no change with it."


def explain(advice: list[Advice], tenants: list[TenantGain], assumed: list[str]) -> Iterator[Part]:
    """Yield what the advice rests on. `assumed` has the flags of costs not given or measured."""
    costs = advice[0].costs
    caution = f" Assumed: {', '.join(assumed)}." * bool(assumed)
    yield (
        f"These are estimates, for {costs.flags()}. With no speculation that gives "
        f"{costs.tokens_per_second():,.0f} tokens per second.{caution}"
    )
    for each in advice:
        yield _drafter_table(each)
        if any(estimate.makes_gpu_wait for estimate in each.estimates):
            yield (
                "There ngramd makes the GPU wait in each step, a cost that is left out. So it must "
                f"gain {WAIT_GAIN_MIN - 1:.0%} over vLLM's own drafters to be advised."
            )
    if tenants:
        yield from _explain_tenants(tenants)


def _drafter_table(advice: Advice) -> Table:
    headings = "drafter", "k", "tokens per step", "verified", "tokens per second", "speed-up"
    return Table(
        f"Each drafter at its best on {advice.engine} {advice.versions}, where ngramd's k is only "
        "its governor's ceiling",
        (*headings, "break-even cost"),
        [
            (
                one.drafter.label,
                str(one.k),
                f"{one.tokens_per_step:.3f}",
                f"{one.verified_per_step:.2f}",
                f"{one.tokens_per_second:,.0f}",
                f"{one.speedup:.2f}x",
                f"{one.break_even_cost:.2f}",
            )
            for one in advice.estimates
        ],
    )


def _explain_tenants(tenants: list[TenantGain]) -> Iterator[Part]:
    yield Table(
        f"The largest of {len(tenants):,} tenant(s), each drafting from its own responses alone",
        ("tenant", "requests", "tokens per step", "speed-up", "a base would add"),
        [
            (
                "none" if one.tenant is None else repr(one.tenant[:40]),
                f"{one.requests:,}",
                f"{one.tokens_per_step:.3f}",
                f"{one.speedup:.2f}x",
                "-" if one.base_gain is None else f"{one.base_gain - 1:+.0%}",
            )
            for one in tenants[:_TENANTS_SHOWN]
        ],
    )
    yield (
        "That base is the log's first quarter, from all tenants, and is tried on the rest. A real "
        "one may hold only what all may read: `ngramd corpus import --pin`, and `base_namespace`."
    )


def tree_table(surveys: list[Survey]) -> Table:
    return Table(
        "Tokens per step with a tree, which SGLang can verify and vLLM cannot",
        ("k", "chain", "tree", "gain"),
        [
            (str(k), f"{chain:.3f}", f"{tree:.3f}", f"{tree / (chain or 1) - 1:+.1%}")
            for k, chain, tree in compare_with_tree(surveys)
        ],
    )


def _flags(estimate: Estimate, sharing: Sharing) -> str:
    environment, arguments = estimate.configuration(sharing.engine_namespace)
    exports = [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
    return "\n".join([*exports, format_flags(arguments)])


def as_text(parts: Sequence[Part], separator: str) -> str:
    def format_part(part: Part) -> str:
        if isinstance(part, Table):
            return printable(f"{part.caption}:\n{format_table(part.headings, part.rows, left=0)}")
        if isinstance(part, Flags):
            return part.flags
        return textwrap.fill(part, _LINE_CHARS, break_on_hyphens=False)

    return separator.join(map(format_part, parts))


def as_json(
    advice: list[Advice], surveys: list[Survey], tenants: list[TenantGain], sharing: Sharing
) -> dict[str, Any]:
    def describe(estimate: Estimate) -> dict[str, Any]:
        environment, arguments = estimate.configuration(sharing.engine_namespace)
        return {
            "drafter": estimate.drafter.label,
            "k": estimate.k,
            "min_confidence": None,  # The governor sets it, wherever it has an effect.
            "tokens_per_step": estimate.tokens_per_step,
            "verified_per_step": estimate.verified_per_step,
            "estimated_speedup": estimate.speedup,
            "estimated_tokens_per_second": estimate.tokens_per_second,
            "break_even_cost": estimate.break_even_cost,
            "engine_arguments": arguments,
            "environment": environment,
        }

    costs = advice[0].costs
    return {
        "concurrency": costs.concurrency,
        "verify_cost": costs.verify_cost,
        "step_ms": costs.step_ms,
        "prefill_ms": costs.prefill_ms,
        "plain_tokens_per_second": costs.tokens_per_second(),
        "namespace": sharing.engine_namespace,
        "tenant_prefix": f"{sharing.name}-" if sharing.has_tenants else None,
        "advice": [
            {
                each.engine.lower(): each.versions,
                "pays": each.best().pays,
                "best": describe(each.best()),
                "drafters": list(map(describe, each.estimates)),
            }
            for each in advice
        ],
        "trees": [
            {"k": k, "chain_tokens_per_step": chain, "tree_tokens_per_step": tree}
            for k, chain, tree in compare_with_tree(surveys)
        ],
        "tenants": [tenant._asdict() for tenant in tenants],
    }
