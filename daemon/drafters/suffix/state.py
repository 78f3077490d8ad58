"""What the drafter keeps for each request, and for each worker."""

from typing import Annotated

from ngramd.daemon.corpus.blocks import Namespace, Response
from ngramd.daemon.corpus.contexts import Window
from ngramd.daemon.corpus.counting import Tally
from ngramd.daemon.corpus.layout import CorpusMemory
from ngramd.daemon.corpus.table import Bucket, Table
from ngramd.daemon.drafters.suffix.candidates import Candidates
from ngramd.daemon.drafters.suffix.scorer import Scorer, load_weights, read_weights
from ngramd.daemon.drafters.suffix.sources import Sources
from ngramd.daemon.drafters.suffix.trail import Trail
from ngramd.shm.limits import DRAFT_LEN_MAX
from ngramd.shm.native.structs import Int32, Struct, struct


@struct
class HistoryIndex(Struct):
    table: Table
    allocation: int  # The address to free. The buckets start at the next cache line.
    buckets_cleared: int
    length: int  # The history's tokens up to here are counted.


@struct
class SuffixRequest(Struct):
    """Positions are the history's, which here starts with the prediction."""

    index: HistoryIndex
    trail: Trail
    followed_len: int  # The trail has moved past the tokens up to here.
    stored_len: int  # Those up to here are in the corpus, or must not be.
    prompt_len: int
    min_confidence: float
    response: Response
    namespace: Namespace


@struct
class Workspace(Struct):
    """Scratch for one draft at a time."""

    scorer: Scorer  # First, to start on a cache line.
    empty_bucket: Bucket  # Stands in for a table that is not ready.
    candidates: Candidates
    window: Window
    tally: Tally
    sources: Sources
    trail: Trail  # The request's, moved along the draft.
    prompt_len: int
    response_len: int
    tokens: Annotated[list[Int32], DRAFT_LEN_MAX]
    confidences: Annotated[list[Int32], DRAFT_LEN_MAX]  # Out of CONFIDENCE_SCALE.


def prepare_workspace(space: Workspace, corpus: CorpusMemory) -> None:
    space.sources.corpus = corpus.view()
    load_weights(space.scorer, read_weights())
