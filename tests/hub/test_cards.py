import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import ModelCard
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

import hf_tsfm
from hf_tsfm.hub.card_metadata import CardMetadata
from hf_tsfm.hub.cards import is_edited, render_card
from hf_tsfm.training.card_metadata import build_fit_metadata
from hf_tsfm.utils.messages import TsfmWarning
from tests.hub.helpers import get_snippet
from tests.tiny import tiny_model, wave
from tests.training.runs import TINY, read_log_values, read_provenance

SHIPPED = sorted(Path(hf_tsfm.__file__).parents[1].glob("model_cards/*/README.md"))
MODEL = tiny_model("cats")


def test_run_card_shows_the_logged_scores(finished_run):
    card = ModelCard.load(finished_run / "README.md")
    data, step = card.data, read_provenance(finished_run)["steps"]
    assert (data.pipeline_tag, data.library_name) == ("time-series-forecasting", "transformers")
    assert (data.license, data.base_model, data.datasets) == ("apache-2.0", None, None)
    for result in data.eval_results:
        measured = read_log_values(finished_run, f"eval_{result.metric_type}")[step]
        assert result.metric_value == pytest.approx(measured, abs=1e-4) and f"| {measured:.3f} |" in card.text
    assert len(data.eval_results) == 2 and "| Seasonal naive | 1.000 |" in card.text
    windows = read_provenance(finished_run)["windows"]
    assert f"| m5 | {windows['m5'] / sum(windows.values()):.1%} |" in card.text and "| private data |" in card.text


def test_each_widget_has_an_input_and_an_image(finished_run):
    card = ModelCard.load(finished_run / "README.md")
    assert len(card.data.widget) == 2
    for widget in card.data.widget:
        assert len(json.loads(f"[{widget['text']}]")) >= 96 and f"]({widget['output']['url']})" in card.text
        with Image.open(finished_run / widget["output"]["url"]) as image:
            # The forecast's blue line.
            assert (np.asarray(image.convert("RGB")) == (0x16, 0x68, 0xC9)).all(axis=-1).sum() > 100


@pytest.mark.parametrize("sizes", [{}, {"quantile_levels": None}, {"num_input_channels": 3}, None], ids=str)
def test_snippet_runs(sizes, tmp_path):
    model = hf_tsfm.load("seasonal-naive") if sizes is None else tiny_model("cats", **sizes)
    model.save_pretrained(tmp_path)
    code = get_snippet(render_card(model, CardMetadata()).decode()).replace("path/to/this/folder", tmp_path.as_posix())
    exec(code, names := {})
    np.testing.assert_allclose(
        names["result"].point, model.with_season(24).forecast([names["history"]], 24).point, atol=1e-3
    )


def test_new_run_replaces_the_card_unless_it_was_edited(run_directory, blank_images):
    hf_tsfm.pretrain(TINY, output_dir=run_directory, overwrite=True, max_steps=2)
    renewed = (run_directory / "README.md").read_text()
    assert "| synthetic series | 100.0% |" in renewed
    (run_directory / "README.md").write_text(edited := renewed.replace("apache-2.0", "mit"))
    with pytest.warns(TsfmWarning, match="Kept your"):
        hf_tsfm.pretrain(TINY, output_dir=run_directory, overwrite=True, max_steps=3)
    assert (run_directory / "README.md").read_text() == edited


def test_line_endings_do_not_count_as_an_edit(finished_run):
    assert not is_edited((finished_run / "README.md").read_bytes().replace(b"\n", b"\r\n"))


def test_public_corpus_and_base_model_reach_the_metadata():
    recorded = {"corpus": "Salesforce/lotsa_data@5eed", "fits": [{"base_model": "ada/base"}, {"base_model": None}]}
    data = ModelCard(render_card(tiny_model("cats", provenance=recorded), CardMetadata()).decode()).data
    assert (data.datasets, data.base_model) == (["Salesforce/lotsa_data"], "ada/base")


@pytest.mark.parametrize("has_output_dir", [True, False])
def test_upload_after_a_fit_contains_no_name_from_the_table(
    hub, run_directory, tmp_path, blank_images, has_output_dir
):
    rows = {"zq_when": pd.date_range("2024-01-01", periods=200), "zq_shop": "zq_leeds", "zq_takings": wave(200)}
    pd.DataFrame(rows).to_csv(file := tmp_path / "zq_ledger.csv", index=False)
    model = hf_tsfm.fit(
        file,
        8,
        run_directory,
        tmp_path / "zq_fit" if has_output_dir else None,
        max_steps=3,
        lora=has_output_dir,
        push_to_hub="ada/fitted",
    )
    files = hub.repos["model", "ada/fitted"].files
    assert not [name for name, content in files.items() if re.search(rb"zq_[a-z]{3}|secret_run", content)]
    card, scores = ModelCard(files["README.md"].decode()), model.config.provenance["fits"][-1]["validation"]
    assert card.data.eval_results[0].metric_value == pytest.approx(scores["after"]["mase"], abs=1e-4)
    assert f"| Seasonal naive | {scores['seasonal_naive']['mase']:.3f} |" in card.text
    assert (tmp_path / "zq_fit/README.md").exists() == has_output_dir


@pytest.mark.parametrize(("steps", "refit_steps"), [(5, 0), (5, 2), (0, 0)])
def test_scores_state_which_weights_they_describe(steps, refit_steps):
    validation = {"windows": 3} | {name: {"mase": 0.5, "crps": 0.4} for name in ("before", "after", "seasonal_naive")}
    fit = {"horizon": 8, "method": "full", "covariates": 0, "steps": steps, "refit_steps": refit_steps}
    model = tiny_model("cats", provenance={"fits": [fit | {"validation": validation}]})
    card = ModelCard(render_card(model, build_fit_metadata(model)).decode())
    assert ("before the refit" in card.data.eval_results[0].dataset_name) == bool(refit_steps)
    assert ("| This model |" in card.text) == (not refit_steps)
    assert ("did not improve on the initial model" in card.text) == (not steps)


@settings(phases=[Phase.explicit, Phase.generate])
@given(st.text(st.sampled_from([*"ab1 \n\r\\`*_[]()<>&|#!:-~'\"{}.@/;", "\x85"]), min_size=1).filter(str.strip))
@example("<img src=x onerror=alert(1)> [a](http://b.c) | `d` {{ 7*7 }} &amp; __e__")
@example("a\n---\nlicense: mit\n---\n# b")
def test_user_text_is_escaped(text):
    MODEL.config.provenance = {"windows": {text: 1}}
    card = ModelCard(render_card(MODEL, CardMetadata(credits={text: text}), tags=[text]).decode())
    line = " ".join(text.split())
    assert card.data.tags[-1] == line and card.data.license == "apache-2.0"
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
    cells = [token.children for token in tokens if token.type == "inline"]
    fraction_index = next(index for index, cell in enumerate(cells) if cell and cell[0].content == "100.0%")
    for cell in (cells[fraction_index - 1], cells[fraction_index + 1]):
        assert [(part.type, part.content) for part in cell] == [("text", line)]


@pytest.mark.parametrize(("content", "message"), [(b"{", "is corrupt"), (b'{"format_version": 2}', "upgrade")])
def test_unreadable_metadata_is_rejected(run_directory, content, message, blank_images):
    (run_directory / "card.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        hf_tsfm.publish(run_directory, "ada/tiny", dry_run=True)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.parent.name)
def test_shipped_card_is_unedited_and_has_suite_scores(path):
    card = ModelCard.load(path)
    assert not is_edited(path.read_bytes())
    assert "Zero-shot suite" in {result.dataset_name for result in card.data.eval_results}
    assert all((path.parent / widget["output"]["url"]).is_file() for widget in card.data.widget)
