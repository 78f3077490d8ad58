"""The recipes in docs/rl.md, through verl's and TRL's own code."""

import itertools
import json
import shlex

import pytest

from ngramd.integration.vllm.generations import Generation
from ngramd.integration.vllm.options import parse_options
from tests.real_vllm import rig
from tests.real_vllm.logprobs import PROMPT
from tests.real_vllm.rl.recipes import PAGE, TRL, TRL_TRAINER, VERL, read_command, run_beside
from tests.real_vllm.server import serving
from tests.support.processes import ngramd

# They share no engine with other tests, so they can go to whichever process is free first.
pytestmark = [pytest.mark.timeout(1800), pytest.mark.xdist_group("rl")]

VERLS_VLLM = "0.24.0"
TRLS_VLLM = "0.35.0"  # The latest that it takes.
VERLS_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # verl cannot patch GPT-2.
LOGPROB_ERROR_MAX = 0.002
DAEMON = "rl"
OPTIONS = ["--name", DAEMON, "--namespace", "rollouts", "--require-daemon"]


@pytest.fixture
def recipes_daemon(shm_dir):
    _, flags = read_command("ngramd start")
    ngramd("start", *flags, "--corpus-size=32MiB", "--workers=1")
    yield
    ngramd("stop", "--name", DAEMON)


def verl_overrides(model, *more):
    rollout = ["tensor_model_parallel_size=1", "dtype=float32", "enforce_eager=true", *more]
    own = [f"model.path={model}", *(f"rollout.{setting}" for setting in rollout)]
    own = [f"actor_rollout_ref.{setting}" for setting in own]
    # The CPU backend has no sleep mode.
    own.append("+actor_rollout_ref.rollout.enable_sleep_mode=false")
    return read_command("python -m verl.trainer.main_ppo", *own)[1]


def trl_flags(folder, *more):
    own = [f"--model_name_or_path={rig.MODEL}", f"--output_dir={folder}", "--report_to=none"]
    return read_command("trl grpo", *own, "--use_cpu", "--bf16=false", *more)[1]


def test_verl_hands_ngramds_options_to_vllm(tmp_path):
    config = run_beside(VERL, VERLS_VLLM, "in_verl", tmp_path, arguments=verl_overrides(rig.MODEL))
    k = config["speculative_config"].pop("num_speculative_tokens")
    assert config["speculative_config"] == {
        "method": "custom_class",
        "model": "ngramd.integration.VllmProposer",
    }
    options = parse_options(config["additional_config"]["ngramd"], k, Generation.V1)
    assert (options.name, options.namespace, options.require_daemon) == (DAEMON, "rollouts", True)
    assert options.is_governed
    assert f"--name {DAEMON} " in shlex.join(read_command("ngramd start")[1])


def test_the_server_for_trl_is_its_own_with_ngramds_flags(tmp_path):
    # TRL reads only vLLM's version here, and this release needs no download.
    arguments = trl_flags(tmp_path)
    found = run_beside(TRL, rig.INSTALLED_VERSION, "in_trl", tmp_path, arguments=arguments)
    variables, flags = read_command("vllm serve")
    host = flags[flags.index("--host") + 1]
    assert found["trainer"] == {"use_vllm": True, "vllm_mode": "server", "vllm_server_host": host}
    assert variables["VLLM_SERVER_DEV_MODE"] == found["dev_mode"]
    # TRL ends its command with the flags that it imposes.
    imposed = itertools.dropwhile(lambda word: word != "--enable-scale-out", found["command"])
    ours = shlex.split(ngramd("vllm-config", *OPTIONS, "--vllm", TRLS_VLLM).stdout)
    assert flags == [rig.MODEL, "--host", host, *imposed, *ours]
    assert shlex.join(["ngramd", "vllm-config", *OPTIONS]) in PAGE.read_text()


def assert_drafted_and_shared(responses):
    status = json.loads(ngramd("status", "--name", DAEMON, "--json").stdout)
    (namespace,) = status["namespaces"]
    assert namespace["namespace"].startswith("rollouts@")
    assert namespace["responses"] == responses
    assert status["accepted_tokens"] > 0


@pytest.mark.long
def test_verls_rollout_server_gives_drafted_samples_their_logprobs(recipes_daemon, tmp_path):
    settings = ["load_format=auto", "max_model_len=128", "max_num_seqs=4", "n=4"]
    settings += ["max_num_batched_tokens=128", "response_length=24", "temperature=0.3"]
    job = {"arguments": verl_overrides(VERLS_MODEL, *settings), "prompt": PROMPT, "epochs": 3}
    errors = run_beside(VERL, VERLS_VLLM, "in_verl", tmp_path, **job)
    assert max(errors) < LOGPROB_ERROR_MAX
    assert_drafted_and_shared(3 * 4)


@pytest.mark.long
@pytest.mark.parametrize("top_k", [0, 5])
def test_trls_trainer_agrees_with_drafted_logprobs(recipes_daemon, tmp_path, monkeypatch, top_k):
    variables, (_, *flags) = read_command("vllm serve")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", variables["VLLM_SERVER_DEV_MODE"])
    if top_k:
        extension = f"{__package__}.torch_top_k.Extension"
        flags += ["--return-sampling-mask", "--worker-extension-cls", extension]
    settings = ["--num_generations=2", "--per_device_train_batch_size=2", "--num_train_epochs=2"]
    settings += ["--max_completion_length=12", "--temperature=0.5", f"--top_k={top_k}"]
    settings += ["--logging_steps=1", "--save_strategy=no"]
    settings += ["--learning_rate=0", "--disable_dropout"]  # So both compute the same logprobs.
    with serving(TRLS_VLLM, flags, tmp_path / "server.log") as ask:
        arguments = trl_flags(tmp_path, *settings, f"--vllm_server_port={ask.port}")
        job = {"arguments": arguments, "prompt": PROMPT}
        found = run_beside(TRL_TRAINER, TRLS_VLLM, "in_trl", tmp_path, **job)
    assert found["has_masks"] == bool(top_k)
    errors = [step["sampling/sampling_logp_difference/max"] for step in found["steps"]]
    assert max(errors) < LOGPROB_ERROR_MAX
    assert_drafted_and_shared(2 * 2)
