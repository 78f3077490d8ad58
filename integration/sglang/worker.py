"""SGLang's NGRAM worker, with ngramd in place of its trie. This has not run on a GPU."""

import os
from typing import Any, Final, NoReturn
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from sglang.srt.runtime_context import get_parallel, get_schedule, get_serving, get_spec
from sglang.srt.speculative import ngram_worker

from ngramd.integration.core.engine import Engine, Model
from ngramd.integration.sglang.flags import read_options
from ngramd.integration.sglang.proposer import SglangProposer
from ngramd.shm.log import logger

_FRONT_PROCESSES: Final = 2  # The tokenizer and the detokenizer.


class _NoTrie:
    """What is left of the corpus that SGLang's worker builds and calls."""

    def __init__(self, **_settings: Any) -> None:
        pass

    def erase_match_state(self, _request_ids: list[str]) -> None:
        pass

    def list_external_corpora(self) -> dict[str, int]:
        return {}

    def load_external_corpus_named(self, *_arguments: Any) -> NoReturn:
        raise ValueError("ngramd keeps this engine's corpus: see `ngramd corpus --help`")

    remove_external_corpus = load_external_corpus_named


class NgramdWorker(ngram_worker.NGRAMWorker):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        with mock.patch.object(ngram_worker, "NgramCorpus", _NoTrie):
            super().__init__(*arguments, **options)
        self._proposer = SglangProposer(
            _describe_engine(self.target_worker),
            read_options(get_spec()),
            get_parallel().tp_group.cpu_group,  # The drafts are wanted on the host.
            self.draft_token_num,
        )

    def insert_prompt_tails(self, batch: Any) -> None:
        self._proposer.note_prefill(batch.reqs)

    def note_request_finished(self, *, rid: str, natural_stop: bool) -> None:
        self._proposer.note_finish(rid)

    def clear_cache_pool(self) -> None:
        """At a flush or a weight update. The corpus stays, since drafts are verified anyway."""
        self._proposer.drop_ended()

    def _prepare_draft_tokens(self, batch: Any) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        return self._proposer.propose(batch.reqs, _read_unlisted(batch, self.draft_token_num))

    def _update_ngram_corpus(self, batch: Any) -> None:
        """The daemon has stored the tokens that the step brought it."""


def _read_unlisted(batch: Any, nodes: int) -> list[list[int]]:
    """Under overlap, the last step's tokens are still on the device, and not in the requests."""
    are_waiting = [request.inflight_steps > 1 for request in batch.reqs]
    if not any(are_waiting):
        return [[]] * len(are_waiting)
    rows = batch.spec_info.accept_tokens.reshape(-1, nodes).tolist()
    counts = batch.spec_info.accept_lens.tolist()
    return [
        row[:count] if is_waiting else []
        for row, count, is_waiting in zip(rows, counts, are_waiting, strict=True)
    ]


def _describe_engine(target: Any) -> Engine:
    config, parallel, serving = target.model_config, get_parallel(), get_serving()
    model = Model(
        config.vocab_size,
        config.context_len,
        config.hf_config,
        serving.tokenizer_path,
        lambda: target.tokenizer,
    )
    replicas = parallel.dp_size
    return Engine(
        logger,
        model,
        can_trim=False,
        max_model_len=None,
        batch_max=get_schedule().max_running_requests * replicas,
        cpus=replicas * max(parallel.tp_size // parallel.nnodes, 1) + _FRONT_PROCESSES,
        server=f"sglang {os.getppid()} {serving.port}" if replicas > 1 else None,
        name=str(serving.served_model_name or "sglang"),
    )
