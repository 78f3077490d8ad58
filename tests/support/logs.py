"""Write logs in every shape and format, and read them back with a tokenizer of bytes."""

import csv
import io
import json
import random
import re

import pyarrow
import pyarrow.parquet

from ngramd.cli.logs.fields import FieldNames
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.traces import Log
from tests.support.processes import ROOT


def write_byte_tokenizer(folder):
    """Write a tokenizer of bytes. Its file asks for truncation, which must be ignored."""
    model = {
        "type": "BPE",
        "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
        "merges": [],
        "byte_fallback": True,
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": model,
        "decoder": {"type": "ByteFallback"},
        "truncation": {
            "direction": "Right",
            "max_length": 4,
            "strategy": "LongestFirst",
            "stride": 0,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


class Reader:
    """Call this with each file's content, to get each request's prompt and response as text."""

    def __init__(self, folder):
        self.folder = write_byte_tokenizer(folder)

    def __call__(self, *contents, **options):
        requests = self.tokens(*contents, **options)
        return [(bytes(prompt).decode(), bytes(response).decode()) for prompt, response in requests]

    def tokens(self, *contents, tokenizer=None, **options):
        paths = [self.folder / f"log{number or ''}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        self.log = Log(paths, Tokenizer(tokenizer or str(self.folder)), **options)
        return [(request.prompt.tolist(), request.response) for request in self.log]


def line_in_the_docs(source):
    docs = (ROOT / "docs" / "logs.md").read_text()
    return FieldNames(select=re.search(rf"# [^\n]*{source}[^\n]*\n--select '([^']+)'", docs)[1])


def chatml(*turns):
    framed = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    return framed + "<|im_start|>assistant\n"


def message(role, content, **others):
    return {"role": role, "content": content, **others}


def chat_response(*replies):
    choices = [{"index": index, "message": reply} for index, reply in enumerate(replies)]
    return {"object": "chat.completion", "choices": choices}


def _chat_call(prompt, response):
    request = {"model": "m", "messages": [message("user", prompt)]}
    return {"request": request, "response": chat_response(message("assistant", response))}


def _completion_call(prompt, response):
    request = {"model": "m", "prompt": chatml(("user", prompt))}
    return {"request": request, "response": {"choices": [{"index": 0, "text": response}]}}


def _parts(text):
    return [{"type": "text", "text": text}]


SHAPES = {
    "pair": lambda p, r: {"id": 1, "prompt": p, "response": r},
    "questions": lambda p, r: {"Question": p, "Answer": r},
    "input and output": lambda p, r: {"input": p, "output": r},
    "alpaca": lambda p, r: {"instruction": p, "input": "", "output": r},
    "messages": lambda p, r: {"messages": [message("user", p), message("assistant", r)]},
    "parts": lambda p, r: {
        "messages": [message("user", _parts(p)), message("assistant", _parts(r))]
    },
    "sharegpt": lambda p, r: {
        "conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": r}]
    },
    "trl": lambda p, r: {"prompt": [message("user", p)], "completion": [message("assistant", r)]},
    "chat call": _chat_call,
    "flat chat call": lambda p, r: {
        "messages": [message("user", p)],
        **chat_response(message("assistant", r)),
    },
    "completion call": _completion_call,
}


def as_batch(calls, has_status=True):
    """Return a batch's input records and its shuffled output records. Old vLLM gave no status."""
    inputs, outputs = [], []
    for number, call in enumerate(calls):
        custom_id = {"custom_id": f"request-{number}"}
        response = (
            {"status_code": 200, "body": call["response"]} if has_status else call["response"]
        )
        inputs.append({**custom_id, "method": "POST", "url": "/v1/x", "body": call["request"]})
        outputs.append({"id": "b", **custom_id, "response": response, "error": None})
    random.Random(0).shuffle(outputs)
    return inputs, outputs


def filled_forms(count):
    """Return responses that differ in every tenth token, which only ngramd drafts past."""
    return [
        [1000 + 10 * number + index // 10 if index % 10 == 9 else index + 1 for index in range(100)]
        for number in range(count)
    ]


def as_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_csv(records, spell=json.dumps, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **dialect)
    writer.writerow(records[0])
    for record in records:
        writer.writerow(spell(v) if isinstance(v, dict | list) else v for v in record.values())
    return text.getvalue()


def as_parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=100)
    return file.getvalue()


FORMATS = {
    "jsonl": as_jsonl,
    "array": json.dumps,
    "indented array": lambda records: json.dumps(records, indent=2),
    "indented objects": lambda records: "\n".join(json.dumps(one, indent=2) for one in records),
    "wrapped array": lambda records: json.dumps({"count": 1, "data": records}, indent=1),
    "csv": as_csv,
    "csv from pandas": lambda records: as_csv(records, spell=repr, lineterminator="\n"),
    "tsv": lambda records: as_csv(records, delimiter="\t"),
    "parquet": as_parquet,
}
