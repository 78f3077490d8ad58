"""Declare the governor's memory. It belongs to the client's owner: see `client/state.py`."""

from typing import Annotated, Final

from ngramd.shm.client.governor.calibration import Calibration
from ngramd.shm.client.governor.costs import Costs
from ngramd.shm.client.governor.forecast import Forecasts
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.native.structs import Float64, Int32, Struct, struct

BUCKETS: Final = 64  # Cumulative probabilities are grouped into this many equal ranges.
NOT_OFFERED: Final = -1


@struct
class Abilities(Struct):
    """This is a `Verifier` in compiled form."""

    is_ragged: bool
    has_scheduler: bool
    runs_ahead: bool
    mixes_prefills: bool
    loses_overlap: bool
    has_graphs: bool
    tokens_max: int
    graph_batches: Annotated[list[Int32], DRAFT_LEN_MAX + 1]  # By width. It may be NOT_OFFERED.


@struct
class Plan(Struct):
    """This is the governor's decision for a whole step. Each row has its own lengths too."""

    # Every request has this many draft positions, unless it is RAGGED. With a draft head, each
    # length here counts only if it is longer than the head's.
    width: int
    # A scheduler gives these to a request that has no lengths yet. The second is for a step that
    # has a prefill, which has no full graph to lose, and in which a token may cost more.
    first_len: int
    first_mixed_len: int
    rest_steps: int  # This many of the next steps should ask for no drafts.


@struct
class Offers(Struct):
    """This sums up the draft positions that a step could verify."""

    counts: Annotated[list[int], BUCKETS]
    gains: Annotated[list[Float64], BUCKETS]  # A position's gain is its cumulative probability.
    gains_by_position: Annotated[list[Float64], DRAFT_LEN_MAX]
    head_len: int  # Only the positions from this up to `k` are offered.
    k: int
    can_pad: bool  # Every row may be given a draft of the step's whole k.


@struct
class Choice(Struct):
    head_len: int  # These first positions are a draft head's, and are always verified.
    draft_len_max: int
    width: int
    bucket_min: int  # If the width is RAGGED, the positions from this bucket up are verified.
    surplus: Float64  # The gain over verifying nothing, in tokens, net of the time that it takes.


@struct
class Traffic(Struct):
    """These are averages over recent steps."""

    steps: int
    verified: Float64  # Tokens per row, less a draft head's.
    accepted: Float64  # Tokens per row.
    head_accepted: Float64  # How many of them a draft head would have gained alone.
    merge_gain: Float64  # How many more the head's positions gain because we may overrule it.
    drafting_share: Float64  # The share of steps that verified anything.
    missed_share: Float64  # Of those with no prefill, the share that ran in no full graph.
    mixed_share: Float64  # The share of steps with a prefill.
    prefill_tokens: Float64  # In such a step.


@struct
class ShadowStep(Struct):
    """This sums up the drafts that shadow mode takes as one step. See `shadowing.py`."""

    rows: int
    verified: int
    gained: int


@struct
class Speedup(Struct):
    """See `speedup.py`. The other mode is plain decoding, or in shadow mode speculation."""

    with_ns: Float64  # This and the next three are as in the engine's `NamedCounters`.
    without_ns: Float64
    draft_len: Float64
    verify_cost: Float64
    waited_ns: Float64  # For the drafts that the engine's latest step verified.
    head_rate: Float64  # A draft head's tokens per step in the text that we draft, or 0.
    # These are for each row of the latest step, if it is counted.
    is_counted: bool
    row_ns: Float64
    other_row_ns: Float64
    other_step_ns: Float64  # The row's share of each further step of the other mode.
    # Since a request last joined, the other mode would have taken this many steps.
    arrivals: Int32
    mean_steps: Float64
    most_steps: Float64  # For the slowest request.
    steps_ns: Float64  # The time that was counted for `mean_steps`.
    fixed_ns: Float64  # The part of a step's time that is the same for any batch.


@struct
class Governor(Struct):
    is_on: bool
    abilities: Abilities
    # With a draft head, a plain step is one that verifies the head's positions and no others.
    head_len: int
    hidden_ns: int  # This much of a wait is spent beside the head, and costs the engine nothing.
    ended_ns: int  # When the client's last step ended, or 0 if the time since then says nothing.
    woke_ns: int  # When the engine first showed that it had work since then, or 0.
    # A simulation gives these in place of the measured times of its last step and of the wait.
    assumed_step_ns: int
    assumed_wait_ns: int
    asking_streak: int  # How many steps in a row have asked for drafts, or minus how many have not.
    # These describe the engine's step that has just ended.
    rows_seen: int  # How many of its rows have had an earlier step.
    tokens_gained: int  # By those rows.
    head_gained: Float64  # This and the next are the sums behind the same averages in `Traffic`.
    merge_gained: Float64
    last_batch: int
    rows_gone: int  # How many rows have left the batch since a new one last joined.
    traffic: Traffic
    # These apply to the step that is being planned.
    tokens_per_ns: Float64  # The engine's speed, which is the price of its time.
    token_worth: Float64  # An accepted token's worth, which is 1 unless the batch is draining.
    threshold: Float64  # About the cumulative probability at which a drafted token pays.
    wait_ns: Float64  # The usual wait for the workers.
    net_gain: Float64  # The average gain from asking the workers at all, as a share of a step.
    rest_steps: int  # How many more steps will not ask the workers.
    plain_steps: int  # Consecutive steps that verified nothing.
    steps_since_plain: int
    recent_width: Float64  # The largest recent width, which decays.
    cumulative: Annotated[list[float], DRAFT_LEN_MAX + 1]  # Scratch: 1, then a draft's.
    offers: Offers
    choice: Choice
    mixed_choice: Choice
    shadow_step: ShadowStep
    shadow_steps: int
    speedup: Speedup
    forecasts: Forecasts
    calibration: Calibration
    costs: Costs
