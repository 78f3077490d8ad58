"""vLLM's own n-gram proposer, loaded from its wheel without installing vLLM."""

import functools
import importlib.util
import subprocess
import sys
import zipfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Final
from unittest import mock

VLLM_VERSION: Final = "0.33.0"
_MEMBER: Final = "vllm/v1/spec_decode/ngram_proposer.py"
_FOLDER: Final = Path(__file__).parents[2] / "build" / "peers"


def new_vllm_proposer(
    lookup_min: int, lookup_max: int, k: int, max_model_len: int, max_num_seqs: int
) -> Any:
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(
            prompt_lookup_min=lookup_min, prompt_lookup_max=lookup_max, num_speculative_tokens=k
        ),
        model_config=SimpleNamespace(max_model_len=max_model_len),
        scheduler_config=SimpleNamespace(max_num_seqs=max_num_seqs),
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
    )
    return _load_module().NgramProposer(config)


@functools.cache
def _load_module() -> ModuleType:
    with zipfile.ZipFile(download_wheel(VLLM_VERSION)) as wheel:
        path = wheel.extract(_MEMBER, _FOLDER)
    spec = importlib.util.spec_from_file_location("vllm_ngram_proposer", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    importlib.import_module("torch")  # Now, or restoring sys.modules below would unload it.
    importlib.import_module("numba")
    stand_ins = {"vllm": ModuleType("vllm"), "vllm.config": SimpleNamespace(VllmConfig=object)}
    with mock.patch.dict(sys.modules, stand_ins):
        spec.loader.exec_module(module)
    sys.modules[spec.name] = module
    return module


def download_wheel(version: str, project: str = "vllm") -> Path:
    pattern = f"{project}-{version}-*.whl"
    if not any(_FOLDER.glob(pattern)):
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", str(_FOLDER)]
        subprocess.run([*download, "--only-binary=:all:", f"{project}=={version}"], check=True)
    return next(_FOLDER.glob(pattern))
