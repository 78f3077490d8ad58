"""Run SGLang's real runner of CUDA graphs on a CPU. A replay calls what would have been captured.

So a step reads the runner's static buffers, is padded to a captured size, and has a GPU's masks.
"""

import contextlib
from types import SimpleNamespace

from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.forward_context import forward_context, get_forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend
from sglang.srt.speculative import eagle_draft_extend_cuda_graph_runner as extend_graphs
from sglang.srt.speculative import eagle_worker_v2
from sglang.srt.speculative.eagle_utils import TreeMaskMode

from ngramd.integration.sglang import inputs

flush_cache = Scheduler.flush_cache


class Replayer(BaseGraphBackend):
    supports_shared_read_events = False

    def __init__(self, _runner):
        self._forwards = {}

    def capture_session(self, _stream=None):
        return contextlib.nullcontext()

    replay_session = capture_session

    def capture_one(self, shape, forward, **_options):
        self._forwards[shape] = forward, get_forward_context()

    def can_run(self, _batch, shape):
        return shape in self._forwards

    def replay(self, shape, _batch):
        forward, context = self._forwards[shape]  # A graph keeps its attention backend.
        with forward_context(context):
            return forward()

    def cleanup(self):
        self._forwards.clear()


def capture(model_runner, **_options):
    runner = decode_cuda_graph_runner.DecodeCudaGraphRunner(model_runner)
    print(f"captured {runner.captured_req_width} nodes for {runner.capture_bs}", flush=True)
    return cuda_graph_setup.GraphCapture(
        runner=runner, memory_phase="target_verify", memory_usage_gb=0, capture_time=0
    )


class ExtendGraphs(extend_graphs.EAGLEDraftExtendCudaGraphRunner):
    def __init__(self, head):
        super().__init__(head)
        print(f"the head captured {self.captured_req_width} for {self.capture_bs}", flush=True)


def capture_for_head(head):
    """Of a head's two passes, only the draft extend has several widths."""
    head.cuda_graph_runner, head.cuda_graph_runner_for_draft_extend = None, ExtendGraphs(head)


def recapture_and_flush(scheduler, *arguments, **options):
    """A weight update may ask for new graphs, but only on a GPU. Here a flush does."""
    scheduler.tp_worker.model_runner.recapture_decode_cuda_graph()
    return flush_cache(scheduler, *arguments, **options)


def install():
    module = decode_cuda_graph_runner
    module.resolve_decode_backend = extend_graphs.resolve_decode_backend = Replayer
    module.get_or_create_global_graph_capture_stream = lambda: None
    module.graph_capture = lambda stream: contextlib.nullcontext(SimpleNamespace(stream=stream))
    cuda_graph_setup.capture_decode_graph = model_runner.capture_decode_graph = capture
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    inputs._NEEDS_FULL_MASKS = True
    eagle_worker_v2.default_tree_mask_mode = lambda: TreeMaskMode.FULL_MASK
    eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs = capture_for_head
    Scheduler.flush_cache = recapture_and_flush
