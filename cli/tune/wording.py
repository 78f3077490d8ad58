"""Word the advice as sentences, tables and JSON, for the terminal and the report."""

import secrets
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from ngramd.cli.output import format_flags, format_table, printable
from ngramd.cli.tune.advice import WAIT_GAIN_MIN, WORTHWHILE_SPEEDUP, Advice, Estimate
from ngramd.cli.tune.costs import Costs
from ngramd.cli.tune.survey import Survey, compare_with_tree
from ngramd.cli.tune.trials import TenantGain
from ngramd.integration.vllm.generations import Generation

_TENANTS_SHOWN: Final = 20


class Sharing(NamedTuple):
    """Who would share responses under the advised settings, and in which namespace.

    All engines on a host meet in one daemon, so no two deployments may get the same name.
    """

    name: str
    is_named: bool  # The user chose the name, and so asked that all requests share it.
    has_tenants: bool  # Each request then names its own namespace, which starts with `name`.

    @classmethod
    def choose(cls, given_name: str | None, has_tenants: bool) -> "Sharing":
        return cls(given_name or f"app-{secrets.token_hex(6)}", bool(given_name), has_tenants)

    @property
    def engine_namespace(self) -> str | None:
        """An engine with tenants has no namespace, so a request that names none shares nothing."""
        return None if self.has_tenants else self.name

    def describe(self) -> str:
        if self.has_tenants:
            return (
                "These flags share nothing until your gateway sets `ngramd_namespace` on each "
                f"request. Set it to {self.name}-TENANT: that prefix is new, so no other "
                "deployment's tenant has the same name."
            )
        origin = "as you asked" if self.is_named else "which is new for this run of tune"
        return (
            f"These flags name the namespace {self.name!r}, {origin}. All users of all engines "
            "that get it draft from each other's responses, so give it to one deployment only. If "
            "its users must be kept apart, tune with --namespace-field or --no-corpus."
        )


class Table(NamedTuple):
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class Flags(NamedTuple):
    flags: str


Part: TypeAlias = str | Table | Flags


def explain(
    advice: list[Advice], tenants: list[TenantGain], sharing: Sharing, assumed: list[str]
) -> Iterator[Part]:
    """Yield the advice in parts. `assumed` has the flags of costs neither given nor measured."""
    yield _cost_model(advice[0].costs, assumed)
    for each in advice:
        yield _drafter_table(each)
        bests = (
            f"{one.speedup:.2f}x at {one.costs.verify_cost:g} (k = {one.point.k})"
            for one in each.best_at_other_costs()
        )
        yield f"The best at other costs: {', '.join(bests)}."
    if tenants:
        yield from _explain_tenants(tenants)
    for each in advice:
        yield recommendation(each, sharing)
        if each.best().pays:
            yield Flags(_flags(each.best(), sharing))


def _cost_model(costs: Costs, assumed: list[str]) -> str:
    caution = f" Assumed: {', '.join(assumed)}. --server URL measures them." * bool(assumed)
    return (
        f"These are estimates, for {costs.flags()}. With no speculation that gives "
        f"{costs.tokens_per_second():,.0f} tokens per second.{caution}"
    )


def _drafter_table(advice: Advice) -> Table:
    verified = "only what is drafted" if advice.target is Generation.V1 else "all k positions"
    headings = "drafter", "k", "tokens per step", "verified", "tokens per second", "speed-up"
    return Table(
        f"Each drafter at its best on {advice.engine} {advice.versions}, which verifies {verified}",
        (*headings, "break-even cost"),
        [
            (
                one.point.drafter.label,
                str(one.point.k),
                f"{one.point.tokens_per_step:.3f}",
                f"{one.verified_per_step:.2f}",
                f"{one.tokens_per_second:,.0f}",
                f"{one.speedup:.2f}x",
                f"{advice.break_even_cost(one):.2f}",
            )
            for one in advice.best_of_each()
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


def recommendation(advice: Advice, sharing: Sharing) -> str:
    best, engine = advice.best(), f"{advice.engine} {advice.versions}"
    if not best.pays:
        return (
            f"On {engine}, speculation won't pay on this traffic: the best estimate is "
            f"{best.speedup:.2f}x, and less than {WORTHWHILE_SPEEDUP}x is lost to its fixed costs. "
            f"Run {advice.engine} with no speculation."
        )
    drafter, break_even = best.point.drafter, advice.break_even_cost(best)
    sentences = [
        f"On {engine}, {drafter.label} gives an estimated {best.speedup:.2f}x, or "
        f"{best.tokens_per_second:,.0f} tokens per second.",
        "Its governor drafts less as the load rises, and stops at a verify cost of about"
        if best.is_governed
        else "These flags lose speed once the verify cost passes",
        f"{break_even:.2f}.",
    ]
    if drafter.has_corpus and drafter.is_vllms:
        sentences.append(
            "Its corpus lets all of the engine's users draft from each other's responses; if they "
            "must not, tune with --namespace-field or --no-corpus."
        )
    elif drafter.has_corpus:
        sentences.append(sharing.describe())
    if drafter.is_vllms or advice.target is Generation.V2:
        sentences.append(_against_the_other_side(advice))
    return " ".join(sentences)


def _against_the_other_side(advice: Advice) -> str:
    is_vllms = advice.best().point.drafter.is_vllms
    other = advice.best_among(lambda drafter: drafter.is_vllms != is_vllms)
    gives = f"{other.point.drafter.label} gives {other.speedup:.2f}x"
    if not is_vllms:
        return (
            f"{gives}, but does not make the GPU wait in each step, a cost that is left out here."
        )
    wait = f", and must gain {WAIT_GAIN_MIN - 1:.0%} to be worth making the GPU wait in each step"
    return f"vLLM's own drafter is the better choice here: {gives}{wait * other.makes_gpu_wait}."


def _flags(estimate: Estimate, sharing: Sharing) -> str:
    environment, arguments = estimate.configuration(sharing.engine_namespace)
    exports = [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
    return "\n".join([*exports, format_flags(arguments)])


def as_text(parts: Sequence[Part]) -> str:
    def format_part(part: Part) -> str:
        if isinstance(part, Table):
            return printable(f"{part.caption}:\n{format_table(part.headings, part.rows, left=0)}")
        if isinstance(part, Flags):
            return part.flags
        return textwrap.fill(part, 96, break_on_hyphens=False)

    return "\n\n".join(map(format_part, parts))


def as_json(advice: list[Advice], tenants: list[TenantGain], sharing: Sharing) -> dict[str, Any]:
    def describe(advice: Advice, estimate: Estimate) -> dict[str, Any]:
        environment, arguments = estimate.configuration(sharing.engine_namespace)
        return {
            "drafter": estimate.point.drafter.label,
            "k": estimate.point.k,
            "min_confidence": None,  # The governor sets it, wherever it has an effect.
            "tokens_per_step": estimate.point.tokens_per_step,
            "verified_per_step": estimate.verified_per_step,
            "estimated_speedup": estimate.speedup,
            "estimated_tokens_per_second": estimate.tokens_per_second,
            "break_even_cost": advice.break_even_cost(estimate),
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
                "best": describe(each, each.best()),
                "drafters": [describe(each, estimate) for estimate in each.best_of_each()],
            }
            for each in advice
        ],
        "trees": [
            {"k": k, "chain_tokens_per_step": chain, "tree_tokens_per_step": tree}
            for k, chain, tree in compare_with_tree(advice[0].surveys)
        ],
        "tenants": [tenant._asdict() for tenant in tenants],
    }
