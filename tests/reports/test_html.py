from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

from tests.made_up_logs import TRACEBACK, header, timed, tunecli, whole_run, write_log
from tunecli.records.summary import summarize
from tunecli.records.types import SizeTiming
from tunecli.reports.progress import progress, rank_correlation


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts, self._open = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        assert not self._open

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        self._open += [tag] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.texts.append(data)


def searched_run():
    times_s = [4e-3, 6e-3, 3e-3, 5e-3, 2e-3, 7e-3]
    return [
        header(),
        timed(1, "dense", 1e-3),
        *(timed(n, "conv", one, predicted_s=one * one) for n, one in enumerate(times_s, 2)),
    ]


def test_the_page_has_every_section_and_fetches_nothing(tmp_path):
    log = write_log(tmp_path / "run.jsonl", whole_run())
    assert tunecli("report", log, "--html", tmp_path / "new" / "run.html").exit_code == 0
    page = Page(tmp_path / "new" / "run.html")
    sections = {"Tasks", "Best so far", "Cost model", "Failures", "Time profile", "Environment"}
    figures = {"89%", "2.00 ms", "1.00 ms", "2.00x", "2.00, 25%", "build 1.5s", "Example 1"}
    assert {*sections, *figures, TRACEBACK} <= set(page.texts)
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in page.elements}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)
    assert not any("url(" in text or "@import" in text for text in page.texts)


def test_the_page_compares_runs(tmp_path):
    first = write_log(tmp_path / "a.jsonl", whole_run())
    second = write_log(tmp_path / "b.jsonl", searched_run())
    flags = ("--baseline", first, "--max-regression", "5", "--html", tmp_path / "both.html")
    assert tunecli("report", first, second, *flags).exit_code == 1
    texts = set(Page(tmp_path / "both.html").texts)
    assert {"Runs side by side", "2.00 ms (0.50x)", "REGRESSED", "1.00"} <= texts


def test_curves_only_fall_and_start_once_every_task_has_a_time(tmp_path):
    found = progress(summarize(write_log(tmp_path / "run.jsonl", searched_run())))
    assert found.tasks["conv"].improvements == [(1, 4e-3), (3, 3e-3), (5, 2e-3)]
    assert dict(found.estimates) == pytest.approx({2: 17e-3, 4: 13e-3, 6: 9e-3})
    assert found.ranking() == (pytest.approx(1.0), 6)


def test_rank_correlation():
    assert rank_correlation([1, 2, 3, 4, 5], [9, 7, 5, 2, 1]) == pytest.approx(-1)
    assert rank_correlation([1, 2, 3, 4, 5], [5, 6, 7, 8, 7]) == pytest.approx(8 / 95**0.5)
    assert rank_correlation([1, 2, 3, 4, 5], [3] * 5) is None
    assert rank_correlation([1, 2], [1, 2]) is None


def test_the_page_shows_latency_across_the_sizes(tmp_path):
    timing = SizeTiming(sizes={"tokens": 48}, share=1.0, default_s=0.002, tuned_s=0.001)
    records = whole_run()
    records[-2] = replace(records[-2], by_size=(timing,))
    tunecli("report", write_log(tmp_path / "run.jsonl", records), "--html", tmp_path / "run.html")
    assert {"Across the sizes", "tokens=48", "2.00x"} <= set(Page(tmp_path / "run.html").texts)
