"""`--report`."""

import html.parser
import json
import re
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.spool import spooled
from ngramd.cli.report.plots import draw_charts
from ngramd.cli.tune.costs import Costs
from ngramd.cli.tune.trials import Trials
from ngramd.integration.vllm.generations import Generation
from ngramd.shm import PrivateDaemon
from tests.support.logs import as_jsonl, write_byte_tokenizer
from tests.support.processes import ROOT, ngramd, run

DEMO_TRACE = ROOT / "cli" / "demo_trace.jsonl"
SECTIONS = [
    "Acceptance by position",
    "Tokens per step against tokens drafted",
    "The corpus as it warms",
]


class Page(html.parser.HTMLParser):
    """A parsed page, with each element's name, attributes and text."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self._open = []
        self.feed(path.read_text())
        assert self._open == []

    def handle_starttag(self, tag, attrs):
        self.elements.append(element := {"tag": tag, "text": "", **dict(attrs)})
        if tag != "meta":
            self._open.append(element)

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self._open:
            element["text"] += data

    def texts(self, key, value):
        return [element["text"] for element in self.elements if element.get(key) == value]


def test_the_page_shows_the_replays_figures_and_needs_nothing_else(tmp_path, daemon):
    flags = ["--json", "--name", daemon.name, "--report", tmp_path / "r.html"]
    figures = json.loads(ngramd("replay", DEMO_TRACE, *flags).stdout)
    page = Page(tmp_path / "r.html")
    assert page.texts("tag", "h2") == [*SECTIONS, "What a tree would gain", "Responses"]
    assert page.texts("tag", "strong")[0] == f"{figures['tokens_per_step']:.2f}"
    acceptance, gains, warming = page.texts("tag", "svg")
    assert "% of drafts" in acceptance
    assert all("ngramd suffix with a corpus" in chart for chart in (gains, warming))
    assert "give --tokenizer" in page.texts("tag", "main")[0]
    links = re.findall(r'(?:src=|href=|url\()"?(.)', (tmp_path / "r.html").read_text())
    assert set(links) <= {"#"}
    assert "url(" not in page.texts("tag", "style")[0]


def test_text_stays_text_and_the_drafted_spans_are_marked(tmp_path):
    risky = '</div><script>alert("&amp;")</script>\x1b[2J\u202e'
    log = tmp_path / "<img src=x>\x07.jsonl"
    log.write_text(as_jsonl([{"prompt": "é🙂 abcd!", "response": f"é🙂 abcd?{risky}"}]))
    flags = ["--tokenizer", write_byte_tokenizer(tmp_path), "--prompt-lookup-min=2", "-k", 16]
    ngramd("replay", log, *flags, "--workers=1", "--report", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert page.texts("class", "response") == [
        'é🙂 abcd?</div><script>alert("&amp;")</script>\\x1b[2J\\u202e'
    ]
    assert page.texts("tag", "mark")[0] == "é🙂 abcd"  # The prefill gave only half of the é.
    assert page.texts("tag", "h1") == ["Speculation on <img src=x>\\x07.jsonl"]
    assert not {"script", "img"} & {element["tag"] for element in page.elements}


def test_tunes_page_has_its_advice(tmp_path):
    (tmp_path / "log").write_text(as_jsonl([{"prompt": [1], "response": list(range(100))}] * 5))
    flags = "--vllm=0.35", "--verify-cost=0", "--report", tmp_path / "r.html"
    printed = ngramd("tune", tmp_path / "log", *flags).stdout
    page = Page(tmp_path / "r.html")
    assert page.texts("tag", "h2") == [
        *SECTIONS,
        "What to run",
        "What a tree would gain",
        "Responses",
    ]
    assert page.texts("tag", "code") == printed.splitlines()[-1:]
    assert "Drafter: vLLM suffix with a corpus, k = " in page.texts("tag", "main")[0]
    assert "All users share responses: see --no-corpus. These flags lose speed past" in printed
    assert page.texts("tag", "caption")[0].startswith("Each drafter at its best")
    assert "vLLM suffix" in page.texts("tag", "svg")[1]


def test_the_charts_plot_the_figures(monkeypatch):
    figures = []
    monkeypatch.setattr(
        Figure, "savefig", lambda one, file, **_: (figures.append(one), file.write("<svg"))
    )
    with spooled([RecordedRequest([np.array([1], np.int32)], list(range(100)))] * 5) as requests:
        with PrivateDaemon(1) as own:
            trials = Trials(own.name, requests)
            surveys = trials.survey([Generation.V1], 8, 1, with_corpus=True)
            outcome = trials.replay(trials.advise(surveys, Generation.V1, Costs(1, 0.01)).best())
        list(draw_charts(outcome, surveys))
    bars, _, warming = (figure.axes[0] for figure in figures)
    shares = outcome.figures()["acceptance_by_position"]
    assert [bar.get_height() for bar in bars.patches] == [100 * share for share in shares]
    cold, *warm = warming.lines[1].get_ydata()
    assert (cold, len(warm), min(warm) > 5) == (1, 4, True)


def test_a_missing_extra_names_its_install_line(tmp_path):
    (tmp_path / "array").write_text('[\n{"prompt": [1], "response": [1]}]')
    for module, extra, arguments in [
        ("matplotlib", "report", [DEMO_TRACE, "--report", tmp_path / "r.html"]),
        ("jq", "logs", [DEMO_TRACE, "--select=."]),
        ("json_stream", "logs", [tmp_path / "array"]),
    ]:
        program = (
            f"import sys; sys.modules[{module!r}] = None; import ngramd.cli.main as m; m.main()"
        )
        refusal = run(sys.executable, "-c", program, "replay", *arguments, check=False).stderr
        assert f"needs {module}: pip install 'ngramd[{extra}]'" in refusal


def test_a_log_with_nothing_to_draft_still_gets_a_page(tmp_path):
    (tmp_path / "log").write_text('{"prompt": [], "response": [1]}')
    ngramd(
        "replay", tmp_path / "log", "--workers=1", "--no-corpus", "--report", tmp_path / "r.html"
    )
    assert "No corpus was tried" in Page(tmp_path / "r.html").texts("tag", "main")[0]


@pytest.mark.parametrize("command", ["replay", "tune"])
@pytest.mark.parametrize(
    ("target", "cause"),
    [("no/r.html", "does not exist"), ("log", "the log itself"), ("other", "not an .html file")],
)
def test_a_report_that_would_fail_or_destroy_a_log_is_refused_first(
    tmp_path, command, target, cause
):
    for name in ("log", "other"):
        (tmp_path / name).write_text("kept")
    result = ngramd(command, tmp_path / "log", "--report", tmp_path / target, check=False)
    assert cause in " ".join(result.stderr.split())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept", "kept"]
