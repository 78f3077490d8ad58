"""Answer MT-bench's questions in vLLM with speculation, and print the acceptance rates.

    python examples/spec_decode.py --method ngramd --model-dir meta-llama/Llama-3.1-8B-Instruct \\
        --prompt-lookup-min 5 --prompt-lookup-max 15 --num-spec-tokens 15

Without the lookup flags ngramd uses its suffix drafter, and with `--namespace` it also drafts from
earlier answers. `--method ngram` runs vLLM's own proposer. Flags take dashes or underscores.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import UnsupportedVllmError, installed_generation
from ngramd.shm.options import DRAFTERS

LOOKUP_DEFAULTS = {"prompt_lookup_min": 2, "prompt_lookup_max": 5}  # As in vLLM's example.
NGRAMD_OPTIONS = ("drafter", "namespace", "min_confidence")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add(flag: str, **options: Any) -> None:
        spellings = dict.fromkeys([f"--{flag}", f"--{flag.replace('-', '_')}"])
        parser.add_argument(*spellings, **options)

    add("method", choices=["ngram", "ngramd"], default="ngramd")
    add("model-dir", default="meta-llama/Llama-3.1-8B-Instruct", help="a hub name or a folder")
    add("prompt-lookup-min", type=int)
    add("prompt-lookup-max", type=int)
    add("drafter", choices=DRAFTERS)
    add("namespace", help="shared with every engine on the daemon that gives this name")
    add("min-confidence", type=float)
    add("num-spec-tokens", type=int, default=2)
    add("dataset-name", choices=["hf", "spec_bench", "custom"], default="hf")
    add("dataset-path", default="philschmid/mt-bench", help="a hub name, or a JSON Lines file")
    add("num-prompts", type=int, default=80)
    add("output-len", type=int, default=256)
    add("temp", type=float, default=0.0)
    add("print-output", action="store_true")
    add("tp", type=int, default=1)
    add("dtype", default="auto")
    add("max-model-len", type=int)
    add("enforce-eager", action="store_true")
    return parser.parse_args()


def read_questions(dataset_name: str, path: str) -> list[str]:
    """Return each record's "prompt", or the first of its "turns" if it is in MT-bench's form."""
    if Path(path).is_file():
        with open(path, encoding="utf-8-sig") as lines:
            records = [json.loads(line) for line in lines if line.strip()]
    elif dataset_name == "hf":
        try:
            from datasets import load_dataset
        except ImportError:
            sys.exit(f"{path} is not a file. To read it from the hub: pip install datasets")
        records = list(load_dataset(path, split="train"))
    else:
        sys.exit(f"there is no file {path}")
    try:
        return [record["turns"][0] if "turns" in record else record["prompt"] for record in records]
    except (KeyError, IndexError, TypeError):
        sys.exit(f'each record of {path} must have "turns" or a "prompt"')


def speculation_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    k = arguments.num_spec_tokens
    values = {name: getattr(arguments, name) for name in (*LOOKUP_DEFAULTS, *NGRAMD_OPTIONS)}
    options = {name: value for name, value in values.items() if value is not None}
    if "ngram" in (arguments.method, arguments.drafter) or options.keys() & LOOKUP_DEFAULTS.keys():
        options = LOOKUP_DEFAULTS | options
    if arguments.method == "ngram":
        if options.keys() & set(NGRAMD_OPTIONS):
            sys.exit("--drafter, --namespace and --min-confidence need --method ngramd")
        return {"speculative_config": {"method": "ngram", "num_speculative_tokens": k, **options}}
    try:
        # No deadline, so that the figures do not depend on how busy the machine is.
        return engine_arguments(installed_generation(), k, options | {"deadline_ms": None})
    except (UnsupportedVllmError, ValueError) as error:
        sys.exit(str(error))


def print_acceptance(metrics: list[Any]) -> None:
    def select(name: str) -> list[Any]:
        return [metric for metric in metrics if metric.name == f"vllm:spec_decode_num_{name}"]

    drafts, drafted, accepted = (
        sum(metric.value for metric in select(name))
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    print(f"drafts: {drafts}\ndrafted tokens: {drafted}\naccepted tokens: {accepted}")
    print(f"mean acceptance length: {1 + accepted / max(drafts, 1):.2f}")
    by_position = zip(*(metric.values for metric in select("accepted_tokens_per_pos")), strict=True)
    for position, counts in enumerate(by_position):
        print(f"acceptance at token {position}: {sum(counts) / max(drafts, 1):.2f}")


def main() -> None:
    arguments = parse_arguments()
    questions = read_questions(arguments.dataset_name, arguments.dataset_path)
    questions = questions[: arguments.num_prompts]
    speculation = speculation_arguments(arguments)

    from vllm import LLM, SamplingParams  # It loads slowly, so the arguments are checked first.

    llm = LLM(
        model=arguments.model_dir,
        tensor_parallel_size=arguments.tp,
        dtype=arguments.dtype,
        max_model_len=arguments.max_model_len,
        enforce_eager=arguments.enforce_eager,
        disable_log_stats=False,
        **speculation,
    )
    sampling = SamplingParams(temperature=arguments.temp, max_tokens=arguments.output_len)
    if llm.get_tokenizer().chat_template:
        results = llm.chat([[{"role": "user", "content": text}] for text in questions], sampling)
    else:
        results = llm.generate(questions, sampling)
    if arguments.print_output:
        for question, result in zip(questions, results, strict=True):
            print(f"prompt: {question!r}\ngenerated text: {result.outputs[0].text!r}\n")
    print_acceptance(llm.get_metrics())


if __name__ == "__main__":
    main()
