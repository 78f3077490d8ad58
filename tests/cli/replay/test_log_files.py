"""Logs as people save them, bad ones, and long ones."""

import bz2
import gzip
import json
import lzma
import sys

import pytest

from ngramd.cli.logs import files
from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.records import RECORD_CHARS_MAX
from ngramd.cli.logs.spool import spooled
from ngramd.cli.logs.tokenizer import TEXT_CHARS_MAX
from ngramd.cli.logs.traces import read_trace
from tests.support.logs import FORMATS, SHAPES, Reader, as_batch, as_csv, as_jsonl, chatml
from tests.support.processes import run

PAIR = '{"id": 1, "prompt": "a\u2028é", "response": "b"}'
RECORDS = [{"prompt": f"a\u2028é {n}\n\nb", "response": 'c, "d"\n🙂'} for n in range(3)]
EXPECTED = [(chatml(("user", record["prompt"])), record["response"]) for record in RECORDS]
TEXT_FORMATS = [name for name in FORMATS if name != "parquet"]


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


@pytest.mark.parametrize("format_", TEXT_FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_line_ends_and_blank_lines_change_nothing(read, format_, encoding):
    text = "\n" + FORMATS[format_](RECORDS).replace("\r\n", "\n") + "\n  \n\n"
    for line_end in ("\n", "\r\n", "\r"):
        assert read(text.replace("\n", line_end).encode(encoding)) == EXPECTED


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_compression_changes_nothing(read, format_, library):
    assert read(library.compress(as_bytes(FORMATS[format_](RECORDS)))) == EXPECTED


@pytest.mark.parametrize("format_", ["jsonl", "indented array", "csv"])
def test_files_that_were_joined_bring_their_own_marks_and_headers(read, format_):
    assert read((FORMATS[format_](RECORDS) + "\n").encode("utf-8-sig") * 2) == EXPECTED * 2


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("title", ["", "sep=;\n", '[Export] of "May, a prompt log\n,,\n\n'])
def test_a_table_may_have_any_separator_and_a_title(read, separator, title):
    rows = [{"": 1, " PROMPT": one["prompt"], "Response ": one["response"]} for one in RECORDS]
    assert read(title + as_csv(rows, delimiter=separator) + separator * 2) == EXPECTED


def test_a_space_after_each_separator_is_no_part_of_a_cell(read):
    assert read('prompt, response\na, "b, c"') == read('prompt,response\na,"b, c"')


def test_a_quote_in_a_tsv_with_no_quoting_is_text(read):
    responses = [response for _, response in read('prompt\tresponse\na\t"b\nc\t"d" e\nf\t"g')]
    assert responses == ['"b', '"d" e', '"g']


@pytest.mark.parametrize("format_", FORMATS)
def test_a_very_long_cell_is_read_whole(read, format_):
    long = "word \n" * 200_000
    assert read(FORMATS[format_]([{"prompt": "a", "response": long}]))[0][1] == long


def test_an_array_may_be_cut_into_chunks_anywhere(read, monkeypatch):
    records = [record | {"more": [True, None, -1.5e10, float("nan"), 10**30]} for record in RECORDS]
    for chunk_chars in range(1, 120):
        monkeypatch.setattr(files, "_CHUNK_CHARS", chunk_chars)
        assert read(json.dumps(records, indent=1)) == EXPECTED


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_that_is_cut_short_anywhere_keeps_its_whole_records(read, indent):
    text = json.dumps([*RECORDS, {"more": [True, None, -1.5e10, "é"]}], indent=indent)
    for end in range(text.index('"more"'), text.rindex("}")):
        causes = []
        assert read(text[:end], on_bad=causes.append) == EXPECTED
        assert causes == [f"{read.log.name}: record 4: the file ends too soon"]


def test_stray_commas_in_an_array_change_nothing(read):
    assert read(json.dumps(RECORDS, indent=1).replace("}\n]", "},\n]")) == EXPECTED


def test_another_encoding_is_asked_for_and_not_guessed(read):
    table = "prompt,response\na,b\nc,café\n".encode("cp1252")
    with pytest.raises(ReplayError, match=r"log:3: after 'caf' come bytes .* --encoding"):
        read(table)
    assert read(table, encoding="cp1252")[1][1] == "café"


def nested(depth):
    return f'{{"prompt": "a", "response": "b", "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", ', "not JSON"),
        (b'{"prompt": "a", "response": "b"} x', "not JSON"),
        (b"1", "a record must have"),
        (b'{"prompt": "a"}', "a record must have .* this one has 'prompt'.* --response-field"),
        (b'{"prompt": "a", "response": [1]}', "the response must be text"),
        (b'{"prompt": "a", "Prompt": "b", "response": "c"}', "2 fields called 'prompt'"),
        (b'{"messages": [{"role": "user"}]}', "message 1: each message must have"),
        (b'{"messages": [{"role": "user", "content": [{"a": 1}]}]}', "part has no text"),
        (b'{"request": {"input": "a"}, "response": {"other": []}}', "must be text"),
        (b'{"prompt": [1.5], "response": [1]}', r"prompt\[0\] must be an integer"),
        (b'{"prompt": [1], "response": [4294967296]}', r"response\[0\] must be from"),
        (b'{"prompt": [1], "response": [5, -1]}', "negative id"),
        (b'{"prompt": "caf\xe9", "response": "b"}', "caf. come bytes that are not UTF-8"),
        (b'{"prompt": "\\ud800", "response": "b"}', "surrogate"),
        (b"[" * 100_000, "recursion"),
        (b"9" * 5000, "digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_reported_with_its_file_line_and_cause_or_skipped(read, line, cause):
    log = b"\n".join([PAIR.encode(), b"", line, nested(100).encode()])
    with pytest.raises(ReplayError, match=rf"log:3: .*{cause}") as raised:
        read(log)
    skipped = []
    assert len(read(log, on_bad=skipped.append)) == 2
    assert (skipped, read.log.bad_records) == ([str(raised.value).rpartition("\n")[0]], 1)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (f"oops\n{PAIR}\n{PAIR}", "log:1: not JSON"),
        (f"[{PAIR}, 7, {PAIR}]", "log:1: record 2: a record must have"),
        (f"[{PAIR}, {PAIR}, {PAIR[:25]}", "log: record 3: the file ends too soon"),
        (f"[\n{PAIR},\n{PAIR},\n", "log: record 3: the file ends too soon"),
        ('prompt,response\n"a\nb",c\nd,e,f\ng,h', r"log:4: the row has 3 cell\(s\)"),
        ("prompt,response\na,b\nc\nd,e", r"log:3: the row has 1 cell\(s\)"),
        ('prompt,response\na,b\nc,"d"e\nf,g', "log:3: a quote is not closed, or not doubled"),
        ('prompt,response\na,b\nc,d\ne,"f\ng,h', "log:4: a quote is not closed"),
        (FORMATS["parquet"]([{"prompt": [1], "response": [n]} for n in (1, -1, 1)]), "log: row 2"),
        (gzip.compress(f"{PAIR}\n{PAIR}\n".encode() + b"\n" * 9**6)[:-8], "log: .* cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("log") else "",
)
def test_each_format_names_the_location_of_a_bad_record_and_can_skip_it(read, log, cause):
    with pytest.raises(ReplayError, match=cause):
        read(log)
    assert len(read(log, on_bad=print)) == 2
    assert read.log.bad_records == 1


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("", "has no response to replay"),
        ("[]", "has no response to replay"),
        ("prompt,response\n", "has no response to replay"),
        ("\nname,age\na,1", "log:2: not JSON, nor a table .* 'name,age'.* --prompt-field"),
        (f"[{PAIR}, {{oops}}, {PAIR}]", "record 2: not JSON .* cannot be told apart"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"PAR1 and no more", "cannot read .*log"),
        (b"\x1f\x8b", "cannot read .*log"),
        (bytes(range(256)), "not JSON, nor a table"),
    ],
)
def test_a_file_that_cannot_be_read_on_is_refused_even_when_skipping(read, log, cause):
    with pytest.raises(ReplayError, match=cause):
        read(log, on_bad=print)


def test_a_record_past_the_size_limit_is_refused(read):
    long = json.dumps({"prompt": "a" * RECORD_CHARS_MAX, "response": "b"})
    causes = []
    assert len(read(f"{PAIR}\n{long}\n{PAIR}", on_bad=causes.append)) == 2
    assert causes == [f"{read.log.name}:2: the record is longer than {RECORD_CHARS_MAX} characters"]
    cell = ("b" * 1023 + "\n") * (RECORD_CHARS_MAX // 1023)
    for log in (f"[{PAIR},\n{long.replace('a' * 99, 'a' * 100)}]", f'prompt,response\na,"{cell}'):
        with pytest.raises(ReplayError, match=f"2: .*{RECORD_CHARS_MAX}"):
            read(log)
    with pytest.raises(ReplayError, match=f"log:1: a text is longer than {TEXT_CHARS_MAX}"):
        read(json.dumps({"prompt": "a" * TEXT_CHARS_MAX, "response": "b"}))


def test_the_rest_of_a_log_is_not_read_once_enough_requests_are(read):
    assert len(read(f"{PAIR}\n{PAIR}\noops", requests_max=2)) == 2


def test_a_tokenizer_is_a_folder_or_a_file_and_a_broken_one_is_named(read, tmp_path):
    assert read(PAIR, tokenizer=str(tmp_path / "tokenizer.json")) == read(PAIR)
    (tmp_path / "empty").mkdir()
    (tmp_path / "tokenizer.json").write_text("{")
    for name, cause in [("", ""), ("empty", "no tokenizer.json"), ("typo", "no such file")]:
        with pytest.raises(ReplayError, match=f"cannot load the tokenizer .*{cause}"):
            read(PAIR, tokenizer=str(tmp_path / name), on_bad=print)


# The whole process's peak: tracemalloc would miss what Arrow and SQLite hold.
READ_AND_SHOW_PEAK = """
import pathlib, sys
from ngramd.cli.logs.spool import spooled
from ngramd.cli.logs.traces import read_trace
with spooled(read_trace(pathlib.Path(sys.argv[1]))) as requests:
    assert sum(1 for _ in requests) == int(sys.argv[2])
print(int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10)
"""


@pytest.mark.parametrize(
    "format_",
    [
        "jsonl",
        *(
            pytest.param(one, marks=pytest.mark.long)
            for one in ("array", "csv", "parquet", "batch")
        ),
    ],
)
def test_ten_times_the_log_takes_the_same_memory(tmp_path, format_):
    def peak_bytes(count):
        choice = {"text": "", "prompt_token_ids": [1], "token_ids": [2]}
        call = SHAPES["completion call"]("a" * 5000, "") | {"response": {"choices": [choice]}}
        if format_ == "batch":
            content = "".join(map(as_jsonl, as_batch([call] * count)))
        else:
            content = FORMATS[format_]([call] * count)
        (tmp_path / "log").write_bytes(as_bytes(content))
        return int(run(sys.executable, "-c", READ_AND_SHOW_PEAK, tmp_path / "log", count).stdout)

    assert peak_bytes(10_000) < peak_bytes(1000) + (16 << 20)  # The log grows by 45 MB.


def test_a_spool_gives_back_what_it_was_given_and_keeps_a_shared_start_once(tmp_path):
    start = list(range(1000))
    prompts = [start, [*start, 1], start[:-1], [*start[:-2], 5, 6], [], [7]]
    (tmp_path / "log").write_text(as_jsonl({"prompt": p, "response": [len(p)]} for p in prompts))
    with spooled(read_trace(tmp_path / "log")) as requests, open(requests.path, "rb") as file:
        for _ in range(2):
            given_back = [(request.prompt.tolist(), request.response) for request in requests]
            assert given_back == [(prompt, [len(prompt)]) for prompt in prompts]
        assert len(file.read()) < 4500


def test_a_full_disk_is_named(tmp_path):
    (tmp_path / "log").write_text(json.dumps({"prompt": list(range(10_000)), "response": [1]}))
    limited = ["prlimit", "--fsize=1000", sys.executable, "-B", "-m", "ngramd.cli"]
    assert "see TMPDIR" in run(*limited, "replay", tmp_path / "log", check=False).stderr
