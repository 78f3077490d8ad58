"""Keep an attention backend and CUDA graphs for each width. This has not run on a GPU.

A width is a tree's number of nodes without its root. SGLang's backends and graph runners read
theirs from its settings when they are built, so each is built under settings of its own.
"""

import contextlib
import copy
from collections.abc import Iterator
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
from ngramd.shm.client.governor.verifier import Verifier, choose_widths

# For each node of its largest graph, a backend keeps about this many bytes per context token.
_GRAPH_BYTES: Final = 5
_TRITON_GRAPH_BYTES: Final = 9
_ACTIVATION_TOKENS_MIN: Final = 2048  # SGLang leaves room for this many, or for a prefill chunk.


class _Runners(NamedTuple):
    attention: Any
    graphs: Any  # None if no batch has a graph.


class Widths:
    """Build this before SGLang builds its attention backend, and call `prepare` after its graphs.

    SGLang's own backend and graphs become those of width 0, and also serve prefills. So it warms up
    and captures as it does without speculation, and not for all requests at the ceiling.
    """

    def __init__(self, model_runner: Any) -> None:
        self._model_runner = runner = model_runner
        self._drafted = choose_widths(get_spec().speculative_num_draft_tokens - 1)[1:]
        self._runners: dict[int, _Runners] = {}
        self._graph_tokens = 0
        runner.init_attention_backends = _settings_of(0)(runner.init_attention_backends)
        runner.init_cuda_graphs = _settings_of(0)(runner.init_cuda_graphs)
        runner.max_shared_logits_buffer_rows = _count_graph_logits
        self._recapture_plain = _settings_of(0)(runner.init_decode_cuda_graph)
        runner.init_decode_cuda_graph = self._recapture

    def prepare(self) -> Verifier:
        """Build the other widths, and return a description that is the same on every rank."""
        runner, schedule = self._model_runner, get_schedule()
        context_bytes = _TRITON_GRAPH_BYTES if "triton" in attention_backends() else _GRAPH_BYTES
        self._graph_tokens = sizes.limit_graph_tokens(
            self._measure_free_bytes(),
            len(self._drafted),
            context_bytes * runner.model_config.context_len,
        )
        self._build()
        tokens_max = min(
            sizes.count_tokens_that_fit(self._measure_free_bytes(), runner.model_config.vocab_size),
            max(schedule.chunked_prefill_size or 0, _ACTIVATION_TOKENS_MIN),
        )
        return Verifier(
            {width: graphs.max_bs if graphs else 0 for width, (_, graphs) in self._runners.items()},
            is_ragged=False,
            mixes_prefills=False,
            loses_overlap=schedule.launches_before_result,
            tokens_max=max(tokens_max, self._drafted[-1] + 1),
        )

    @contextlib.contextmanager
    def use(self, width: int) -> Iterator[None]:
        """Make the model verify trees of this width."""
        runner = self._model_runner
        former = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend, runner.decode_cuda_graph_runner = self._runners[width]
        try:
            with _settings_of(width):
                yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = former

    def _build(self) -> None:
        runner = self._model_runner
        self._runners = {0: _Runners(runner.attn_backend, runner.decode_cuda_graph_runner)}
        for width in reversed(self._drafted):
            with _settings_of(width):
                self._runners[width] = _Runners(self._build_attention(), None)
            if runner.decode_cuda_graph_runner:
                with self.use(width):
                    self._runners[width] = _Runners(runner.attn_backend, self._capture(width + 1))

    def _build_attention(self) -> Any:
        attention = build_attention_backends(model_runner=self._model_runner).attn_backend
        self._model_runner.runner_ids.bind_and_verify_backends([attention])
        verifying = attention.resolve(ForwardMode.TARGET_VERIFY)
        # Triton's kernel for chains would take gigabytes, for all requests at each width.
        if getattr(verifying, "use_verify_splitkv", False):
            verifying.use_verify_splitkv = False
        return attention

    def _capture(self, nodes: int) -> Any:
        graph = get_exec().graph
        batches, _ = get_batch_sizes_to_capture(self._model_runner, nodes)
        batches = [batch for batch in batches if batch * nodes <= self._graph_tokens]
        if not batches:
            return None
        if not graph.disable_cuda_graph_padding:
            batches = sizes.thin_out_graphs(batches)
        config = copy.deepcopy(graph.cuda_graph_config)
        config.decode.bs, config.decode.max_bs = batches, batches[-1]
        with graph.override(cuda_graph_config=config):
            return cuda_graph_setup.capture_decode_graph(model_runner=self._model_runner).runner

    def _recapture(self) -> None:
        """Replace every width's graphs, which a weight update may ask for."""
        for width in self._drafted:
            cuda_graph_setup.release_decode_cuda_graph(
                decode_runner=self._runners.pop(width).graphs,
                eager_runner=self._model_runner.eager_runner,
            )
        self._recapture_plain()
        self._build()

    def _measure_free_bytes(self) -> float:
        """Return the least that any rank has free, so that all of them choose the same sizes."""
        runner, group = self._model_runner, get_parallel().tp_group
        free_gib: float = get_available_gpu_memory(
            runner.device, runner.gpu_id, group.world_size > 1, cpu_group=group.cpu_group
        )
        return free_gib * 2**30


@contextlib.contextmanager
def _settings_of(width: int) -> Iterator[None]:
    spec = get_spec()
    # A tree of one or two nodes is a chain, for which backends have faster kernels.
    breadth = spec.speculative_eagle_topk if width > 1 else 1
    with spec.override(speculative_num_draft_tokens=width + 1, speculative_eagle_topk=breadth):
        yield


def _count_graph_logits() -> int:
    """Return the rows of the logits buffer, which the graphs of all widths share."""
    return int(max(sizes.GRAPH_TOKENS_MAX, *get_exec().graph.cuda_graph_config.decode.bs))
