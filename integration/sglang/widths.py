"""Keep an attention backend and CUDA graphs for each width. This has not run on a GPU.

A width is a tree's number of nodes without its root. SGLang's backends and graph runners read
theirs from its settings when they are built, so each is built under settings of its own.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    build_attention_backends,
)
from sglang.srt.model_executor.runner import get_batch_sizes_to_capture
from sglang.srt.runtime_context import (
    attention_backends,
    get_exec,
    get_parallel,
    get_schedule,
    get_spec,
)
from sglang.srt.utils import get_available_gpu_memory

from ngramd.integration.sglang import sizes
from ngramd.shm.client.governor.verifier import Verifier
from ngramd.shm.log import logger

# For each node of its largest graph, a backend keeps about this many bytes per context token.
_GRAPH_BYTES: Final = 5
_TRITON_GRAPH_BYTES: Final = 9


class Runners(NamedTuple):
    attention: Any
    graphs: Any  # None if no batch has a graph.


class Widths:
    """Build this before SGLang builds its attention backend, and call `prepare` after its graphs.

    SGLang's own backend and graphs become those of the first of `widths`, and also serve prefills.
    So it warms up and captures for the narrowest steps, and not for all requests at the ceiling.
    """

    def __init__(self, model_runner: Any, widths: Sequence[int]) -> None:
        self._model_runner = runner = model_runner
        self._own, *self._wider = widths
        self._runners: dict[int, Runners] = {}
        self._graph_tokens = 0
        under_own_settings = settings_of(self._own)
        runner.init_attention_backends = under_own_settings(runner.init_attention_backends)
        runner.init_cuda_graphs = under_own_settings(runner.init_cuda_graphs)
        runner.max_shared_logits_buffer_rows = self._count_graph_logits
        self._recapture_own = under_own_settings(runner.init_decode_cuda_graph)
        runner.init_decode_cuda_graph = self._recapture

    def prepare(self, models: int = 1) -> None:
        """Build the other widths, leaving room for as many `models` to have graphs for each."""
        runner = self._model_runner
        context_bytes = _TRITON_GRAPH_BYTES if "triton" in attention_backends() else _GRAPH_BYTES
        self._graph_tokens = sizes.limit_graph_tokens(
            self._measure_free_bytes(),
            len(self._wider) * models,
            context_bytes * runner.model_config.context_len,
        )
        self._build()

    def describe(self) -> Verifier:
        """Return a description that is the same on every rank. Call this after the last capture."""
        runner, schedule = self._model_runner, get_schedule()
        tokens_max = min(
            sizes.count_tokens_that_fit(self._measure_free_bytes(), runner.model_config.vocab_size),
            max(schedule.chunked_prefill_size or 0, sizes.ACTIVATION_TOKENS_MIN),
        )
        return Verifier(
            {width: graphs.max_bs if graphs else 0 for width, (_, graphs) in self._runners.items()},
            is_ragged=False,
            mixes_prefills=False,
            loses_overlap=schedule.launches_before_result,
            tokens_max=max(tokens_max, self._wider[-1] + 1),
        )

    def list_graph_batches(self, width: int) -> list[int]:
        graphs = self._runners[width].graphs
        return list(graphs.capture_bs) if graphs else []

    @contextlib.contextmanager
    def use(self, width: int) -> Iterator[None]:
        """Make the model verify trees of this width."""
        runner = self._model_runner
        former = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend, runner.decode_cuda_graph_runner = self._runners[width]
        try:
            with settings_of(width):
                yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = former

    def _build(self) -> None:
        runner = self._model_runner
        self._runners = {self._own: Runners(runner.attn_backend, runner.decode_cuda_graph_runner)}
        for width in reversed(self._wider):
            with settings_of(width):
                self._runners[width] = Runners(self._build_attention(), None)
            if runner.decode_cuda_graph_runner:
                with self.use(width):
                    self._runners[width] = Runners(runner.attn_backend, self._capture(width + 1))

    def _build_attention(self) -> Any:
        attention = build_attention_backends(model_runner=self._model_runner).attn_backend
        self._model_runner.runner_ids.bind_and_verify_backends([attention])
        verifying = attention.resolve(ForwardMode.TARGET_VERIFY)
        # Triton's kernel for chains would take gigabytes, for all requests at each width.
        if getattr(verifying, "use_verify_splitkv", False):
            verifying.use_verify_splitkv = False
        return attention

    def _capture(self, nodes: int) -> Any:
        batches, _ = get_batch_sizes_to_capture(self._model_runner, nodes)
        batches = [batch for batch in batches if batch * nodes <= self._graph_tokens]
        if not batches:
            return None
        if not get_exec().graph.disable_cuda_graph_padding:
            batches = sizes.thin_out_graphs(batches)
        with capturing(batches):
            return cuda_graph_setup.capture_decode_graph(model_runner=self._model_runner).runner

    def _recapture(self) -> None:
        """Replace every width's graphs, which a weight update may ask for."""
        for width in self._wider:
            cuda_graph_setup.release_decode_cuda_graph(
                decode_runner=self._runners.pop(width).graphs,
                eager_runner=self._model_runner.eager_runner,
            )
        self._recapture_own()
        self._build()

    def _count_graph_logits(self) -> int:
        """Return the rows of the logits buffer, which the graphs of all widths share."""
        batches, _ = get_batch_sizes_to_capture(self._model_runner, self._own + 1)
        return int(max(sizes.GRAPH_TOKENS_MAX, max(batches) * (self._own + 1)))

    def _measure_free_bytes(self) -> float:
        """Return the least that any rank has free, so that all of them choose the same sizes."""
        runner, group = self._model_runner, get_parallel().tp_group
        free_gib: float = get_available_gpu_memory(
            runner.device, runner.gpu_id, group.world_size > 1, cpu_group=group.cpu_group
        )
        return free_gib * 2**30


@contextlib.contextmanager
def settings_of(width: int) -> Iterator[None]:
    """Give SGLang the settings that it would have if every step had this width."""
    spec = get_spec()
    # A tree of one or two nodes is a chain, for which backends have faster kernels.
    breadth = spec.speculative_eagle_topk if width > 1 else 1
    # Beside a head, some backends and graphs take the width from the head's number of steps.
    steps = spec.speculative_num_steps if spec.speculative_algorithm == "NGRAM" else width
    with spec.override(
        speculative_num_draft_tokens=width + 1,
        speculative_eagle_topk=breadth,
        speculative_num_steps=steps,
    ):
        yield


@contextlib.contextmanager
def capturing(batches: Sequence[int]) -> Iterator[None]:
    """Make a graph runner that is built inside capture these batch sizes, which must ascend."""
    graph = get_exec().graph
    config = copy.deepcopy(graph.cuda_graph_config)
    config.decode.bs, config.decode.max_bs = list(batches), batches[-1]
    with graph.override(cuda_graph_config=config):
        yield


def log_widths(verifier: Verifier) -> None:
    logger.info(
        "ngramd verifies at most %d nodes in a step. The largest batch with a graph, by the nodes "
        "per request: %s",
        verifier.tokens_max,
        {width + 1: batch for width, batch in sorted(verifier.widths.items())},
    )
