"""Stand in for vLLM's V1 model runner, so that the V1 adapter can run without a model."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from ngramd.integration import VllmProposer


def new_sampling_params(extra_args: Any = None, **given: Any) -> Any:
    defaults = {"eos_token_id": None, "stop_token_ids": None, "max_tokens": None}
    return SimpleNamespace(extra_args=extra_args, **defaults | given)


@dataclass
class RequestState:
    prompt_token_ids: list[int] | None
    num_prompt_tokens: int
    prompt_is_token_ids: list[bool] | None = None
    sampling_params: Any = field(default_factory=new_sampling_params)
    output_token_ids: list[int] = field(default_factory=list)
    ngramd_cache_salt: str | None = field(default_factory=lambda: None)  # The plug-in sets it.


class InputBatch:
    req_ids: list[str]
    logitsprocs = SimpleNamespace(non_argmax_invariant=())

    def __init__(self) -> None:
        self.req_ids = []

    def __setattr__(self, name: str, value: object) -> None:
        """To set `req_ids` is to change the batch, after which vLLM makes its metadata anew."""
        super().__setattr__(name, value)
        super().__setattr__("sampling_metadata", object())


def new_vllm_config(options: dict[str, Any], k: int, max_num_seqs: int, max_model_len: int) -> Any:
    """It has the options in the places of both generations."""
    return SimpleNamespace(
        additional_config={"ngramd": options},
        speculative_config=SimpleNamespace(
            num_speculative_tokens=k,
            speculator_options=options,
            prompt_lookup_min=None,
            prompt_lookup_max=None,
            enable_adaptive_verification=False,
        ),
        scheduler_config=SimpleNamespace(
            max_num_seqs=max_num_seqs, max_num_batched_tokens=8192, async_scheduling=False
        ),
        compilation_config=SimpleNamespace(
            cudagraph_mode=SimpleNamespace(separate_routine=lambda: False)
        ),
        instance_id="",
        max_concurrent_batches=2,
        parallel_config=SimpleNamespace(
            tensor_parallel_size=1,
            local_world_size=1,
            data_parallel_size=1,
            data_parallel_size_local=1,
        ),
        model_config=SimpleNamespace(
            hf_config=None,
            served_model_name=None,
            max_model_len=max_model_len,
            tokenizer="stand-in",
            skip_tokenizer_init=True,
            is_hybrid=False,
            is_attention_free=False,
            get_vocab_size=lambda: 1 << 17,
        ),
    )


class StandInRunner:
    def __init__(self, vllm_config: Any) -> None:
        self.vllm_config = vllm_config
        self.max_num_reqs = vllm_config.scheduler_config.max_num_seqs
        self.drafter = VllmProposer(vllm_config)
        self.requests: dict[str, RequestState] = {}
        self.input_batch = InputBatch()
        self.drafter.load_model(None)

    def _update_states(self, scheduler_output: Any) -> None:
        """Do nothing. The adapter wraps this method of vLLM's runner."""
