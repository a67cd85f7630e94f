from base64 import b64decode
from datetime import date
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np

import hf_tsfm
from tests.evaluation.tables import shops

MARKUP = '<b>"Tea" & $\\frac$</b><script>alert(1)</script> 東京'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_is_self_contained_and_escapes_user_text(tmp_path):
    table = shops([150, 150, 150]).replace({"s1": MARKUP})
    table.loc[290:299, "y"] += 100
    run = hf_tsfm.backtest(table, 7, {f"model {MARKUP}": "naive"}, report=tmp_path / "out.html")
    page = Page(tmp_path / "out.html")
    assert not page.tags & {"b", "script", "link"} and MARKUP in run.verdict and run.verdict in page.texts
    assert next(filter(str.strip, page.texts[page.texts.index("Worst series") + 1 :])) == f"{MARKUP} · y"
    best = run.scores.iloc[0]
    assert f"{best['mase_low']:#.3g} to {best['mase_high']:#.3g}" in page.texts

    sources = [value for name, value in page.attributes if name in ("src", "href")]
    charts = [
        ElementTree.fromstring(b64decode(source.removeprefix("data:image/svg+xml;base64,"))) for source in sources
    ]
    assert [chart.tag.rpartition("}")[2] for chart in charts] == ["svg"] * 4


def test_every_model_keeps_its_color_when_seasonal_naive_ranks_first(tmp_path):
    table = shops([140]).drop(columns="price").assign(y=np.tile(np.arange(7.0), 20) + np.arange(140) / 100)
    table.to_csv(tmp_path / "sales.csv", index=False)
    run = hf_tsfm.backtest(tmp_path / "sales.csv", 7, ["seasonal-naive", "naive"], report=tmp_path / "out.html")
    page = Page(tmp_path / "out.html")
    text = " ".join(page.texts)
    assert run.ranking == ["seasonal-naive", "naive"] and "Use seasonal-naive." in text
    assert f"sales.csv, run on {date.today()}" in text and str(tmp_path) not in text and "'date'" in text
    series_chart = b64decode([value for name, value in page.attributes if name == "src"][-1].partition(",")[2])
    assert b"stroke: #1668c9" in series_chart and b"stroke: #8c939c" in series_chart
    assert [text.partition(":")[0] for text in page.texts if ": MASE" in text][1:] == run.ranking


def test_a_tie_with_the_baseline_gets_a_recommendation(tmp_path):
    run = hf_tsfm.backtest(shops(), 7, "naive", report=tmp_path / "out.html")
    assert "cannot be told apart" in run.verdict
    assert any(text.startswith(f"Use {run.ranking[0]}") for text in Page(tmp_path / "out.html").texts)


def test_a_report_on_one_window_of_a_flat_series_reports_the_undefined_scores(tmp_path):
    hf_tsfm.backtest(shops([30]).assign(y=np.zeros(30)), 1, "naive", windows=1, report=tmp_path / "out.html")
    text = " ".join(Page(tmp_path / "out.html").texts)
    assert "too few for intervals" in text and "left out of MASE" in text and "nan" not in text
