"""Tell the governor what each of the V1 runner's steps holds, which the proposer is not told."""

import functools
from typing import Any

from ngramd.integration.core.adapter import AdapterCore
from ngramd.integration.vllm.graphs import find_graph_batches
from ngramd.shm.client.governor.verifier import Verifier


def describe_steps(runner: Any, core: AdapterCore, k: int) -> None:
    update_states, config = runner._update_states, runner.vllm_config

    @functools.cache
    def find_graph_batch() -> int:
        """Return the largest batch that has a full graph, which needs k drafts in every row.

        vLLM settles its graphs after it loads the model, so this waits for the first step.
        """
        scheduler, compilation = config.scheduler_config, config.compilation_config
        query_lens = {k + 1: scheduler.max_num_seqs}
        widths = find_graph_batches(compilation, compilation.cudagraph_mode, query_lens)
        core.client.govern(Verifier(widths, tokens_max=scheduler.max_num_batched_tokens))
        return widths.get(k, 0)

    def describe_and_update(output: Any) -> Any:
        if batch := len(output.num_scheduled_tokens):
            with core.guard("ngramd could not time a step"):
                verified = sum(map(len, output.scheduled_spec_decode_tokens.values()))
                prefill_tokens = output.total_num_scheduled_tokens - batch - verified
                graph_batch = find_graph_batch()
                missed = graph_batch > 0 and (verified < batch * k or batch > graph_batch)
                core.client.note_start()
                core.client.describe_step(batch, verified, prefill_tokens, missed)
        return update_states(output)

    runner._update_states = describe_and_update
