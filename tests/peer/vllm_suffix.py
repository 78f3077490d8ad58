"""vLLM's real `SuffixSpeculator`, from its wheel, on Triton's interpreter."""

import functools
import importlib.util
import itertools
import os
import re
import subprocess
import sys
import zipfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from benchmarks.peers.vllm_peer import download_wheel

VLLM_VERSION = "0.36.0"
TRITON_VERSION = "3.9.0"
_MEMBER = "vllm/v1/worker/gpu/spec_decode/suffix/speculator.py"


def default_settings():
    with zipfile.ZipFile(download_wheel(VLLM_VERSION)) as wheel:
        source = wheel.read("vllm/config/speculative.py").decode()
    found = re.findall(r"(suffix_decoding_\w+): int = (\d+)(?: << (\d+))?", source)
    return {name: int(number) << int(shift or 0) for name, number, shift in found}


class RealSuffixProposer:
    """Drives vLLM's speculator with a replay's calls, as the V2 runner would."""

    def __init__(self, k, batch_max, max_model_len, **settings):
        self._tokens = torch.zeros((batch_max, max_model_len), dtype=torch.int32)
        self._lens = torch.zeros(batch_max, dtype=torch.int32)
        self._prompt_lens = np.zeros(batch_max, np.int32)
        self._handles = itertools.count()
        self._slots = {}
        config = SimpleNamespace(
            speculative_config=SimpleNamespace(
                num_speculative_tokens=k,
                enable_adaptive_verification=False,
                **default_settings() | settings,
            ),
            scheduler_config=SimpleNamespace(max_num_seqs=batch_max),
            model_config=SimpleNamespace(max_model_len=max_model_len),
        )
        states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=self._tokens),
            total_len=SimpleNamespace(gpu=self._lens),
            prompt_len=SimpleNamespace(np=self._prompt_lens),
            req_id_to_index=self._slots,
        )
        self._speculator = _load_module().SuffixSpeculator(config, torch.device("cpu"), states)

    def open(self, prompt):
        request = next(self._handles)
        slot = min(set(range(len(self._lens))) - set(self._slots.values()))
        self._slots[request] = slot
        self._lens[slot], self._prompt_lens[slot] = 0, len(prompt)
        self.extend(request, prompt)
        return request

    def extend(self, request, tokens):
        slot = self._slots[request]
        self._tokens[slot, self._lens[slot] :][: len(tokens)] = torch.tensor(tokens)
        self._lens[slot] += len(tokens)

    def propose(self, requests, new_tokens):
        for request, tokens in zip(requests, new_tokens, strict=True):
            self.extend(request, tokens)
        slots = torch.tensor([self._slots[request] for request in requests], dtype=torch.int32)
        batch = SimpleNamespace(num_reqs=len(requests), idx_mapping=slots)
        sampled = torch.tensor(list(map(len, new_tokens)), dtype=torch.int32)
        last = self._tokens[torch.arange(len(self._lens)), self._lens - 1].long()
        with np.errstate(over="ignore"):  # Its hash wraps around.
            arguments = (batch, None, None, None, None, sampled, None, last, None, None, None)
            return self._speculator.propose(*arguments).tolist()

    def finish(self, *requests):
        self._speculator.on_requests_finished(requests)
        for request in requests:
            del self._slots[request]


@functools.cache
def _load_module():
    wheel_path = download_wheel(VLLM_VERSION)
    triton = _import_triton(wheel_path.with_name(f"triton-{TRITON_VERSION}"))
    with zipfile.ZipFile(wheel_path) as wheel:
        path = wheel.extract(_MEMBER, wheel_path.parent)
    spec = importlib.util.spec_from_file_location("vllm_suffix_speculator", path)
    module = importlib.util.module_from_spec(spec)
    stand_ins = {
        "vllm.config": mock.Mock(),
        "vllm.logger": mock.Mock(),
        "vllm.triton_utils": SimpleNamespace(HAS_TRITON=True, tl=triton.language, triton=triton),
        "vllm.utils.torch_utils": SimpleNamespace(
            async_tensor_h2d=lambda values, _device, dtype: torch.tensor(values, dtype=dtype)
        ),
        "vllm.v1.worker.gpu.input_batch": mock.Mock(),
        "vllm.v1.worker.gpu.spec_decode.speculator": SimpleNamespace(BaseSpeculator=object),
    }
    with mock.patch.dict(sys.modules, stand_ins):
        spec.loader.exec_module(module)
    return module


def _import_triton(folder):
    """Import Triton from its own folder, or torch would pick it up in every other test."""
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
        subprocess.run([*install, f"triton=={TRITON_VERSION}"], check=True)
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.append(str(folder))
    interpreter = importlib.import_module("triton.runtime.interpreter")
    builder = interpreter.InterpreterBuilder
    load = builder.create_masked_load

    def load_with_any_mask(self, pointers, mask, *others):
        """The interpreter takes only boolean masks, and itself makes others."""
        mask = interpreter.TensorHandle(mask.data.astype(bool), mask.dtype)
        return load(self, pointers, mask, *others)

    builder.create_masked_load = load_with_any_mask
    return importlib.import_module("triton")
