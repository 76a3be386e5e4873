"""The benchmarks' own arithmetic and page writing."""

import re
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import PAGE
from benchmarks.chart import chart
from benchmarks.index import count_rounds
from benchmarks.report import filled


@pytest.mark.parametrize(
    ("spans", "rounds"),
    [([], 0), ([(0, 5), (1, 6), (4, 9)], 1), ([(5, 10), (0, 5)], 2), ([(0, 5), (4, 9), (8, 13)], 2)],
)
def test_a_round_begins_after_an_answer(spans, rounds):
    assert count_rounds(spans) == rounds


def test_new_figures_replace_the_old_and_leave_the_prose():
    page = PAGE.read_text()
    names = set(re.findall(r"<!-- (\w+) -->", page)) - {"end"}
    prose = re.sub(r"(<!-- (?!end)\w+ -->\n).*?(?=<!-- end)", r"\1new\n", page, flags=re.DOTALL)
    assert names
    assert filled(page, dict.fromkeys(names, "new")) == prose


def test_the_chart_is_xml_whatever_the_names():
    drawing = ElementTree.fromstring(chart("a < b", {"ours & co": (0.2, 0.1), "theirs": (12.0, 0.004)}))
    assert {"a < b", "ours & co", "200 ms", "12.0 s"} <= {element.text for element in drawing}
