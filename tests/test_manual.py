"""The manual's code blocks and the examples run as they are written."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hf_tsfm
from hf_tsfm.checkpoints import DEFAULT_MODEL, NANO_DIRECTORY
from hf_tsfm_cli.app import main
from tests.corpora import waves, write_subset
from tests.hub.conftest import hub  # noqa: F401
from tests.tiny import tiny_model, wave
from tests.training.runs import TINY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These run until interrupted, need other environments, or score whole benchmarks. Other tests cover them.
NOT_RUN = re.compile(r"hf-tsfm (demo|serve|evaluate|reproduce)|zero-shot|import ray|pyspark")
SHORT_RUN_FLAGS = {"pretrain": ["--max_steps", "2", "--overwrite"], "compare": ["--max-steps", "2"]}


def write_example_files():
    days = pd.date_range("2024-01-01", periods=428)
    rows = pd.DataFrame({"date": days, "price": 5 + wave(428, 1), "promotion": np.arange(428) % 9 // 8})
    sales = rows.assign(y=50 + 5 * wave(428))
    Path("quickstart").mkdir()
    for name in ("sales.csv", "quickstart/sales.csv", "traffic.csv", "orders.csv"):
        sales[:400].to_csv(name, index=False)
    sales.assign(y=sales["y"][:400]).to_csv("planned.csv", index=False)
    rows[400:].to_csv("plan.csv", index=False)
    sales.to_parquet("meters.parquet")
    Path("readings").mkdir()
    sales.to_parquet("readings/2024.parquet")
    shops = rows.assign(offer=rows["promotion"], visits=wave(428, 2), kind="kiosk", floor_area=20, y=sales["y"])
    shops[:60].to_csv("shops.csv", index=False)
    shops[60:][["date", "offer"]].to_csv("offers.csv", index=False)
    write_subset(Path("corpus"), "waves", waves(9))
    Path("recipe.yaml").write_text(str(TINY))
    for name in ("run", "my-run"):
        shutil.copytree(NANO_DIRECTORY / "0.1.0", name)
    # A directory takes precedence over a Hub id, so small models replace the default ones.
    shutil.copytree(NANO_DIRECTORY / "0.1.0", DEFAULT_MODEL)
    tiny_model("chronos2").save_pretrained("amazon/chronos-2")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_the_files_in_commands_exist(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
    for path in re.findall(r"\b(?:scripts|configs|examples|tests)/[\w/-]+\.(?:py|yaml)", text):
        assert (ROOT / path).exists(), path


def test_the_api_page_has_every_public_function():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert {name for name in hf_tsfm.__all__ if name.islower()} == set(re.findall(r"^\| \[`(\w+)\(", text, re.M))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if p.stem != "external-benchmarks"], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch, hub):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    write_example_files()
    # For speed, every training run is cut short.
    fit, pretrain, short = hf_tsfm.fit, hf_tsfm.pretrain, {"max_steps": 2, "output_dir": "short-run"}
    monkeypatch.setattr("hf_tsfm.training.fit.hyperparameters.MIN_CYCLE_STEPS", 5)
    monkeypatch.setattr("hf_tsfm.training.fit.schedule.MIN_IMPROVEMENT", 1)
    monkeypatch.setattr(hf_tsfm, "fit", lambda *args, **kwargs: fit(*args, **kwargs | {"overwrite": True}), False)
    monkeypatch.setattr(hf_tsfm, "pretrain", lambda *args, **kwargs: pretrain(*args, **kwargs | short), False)
    names = {"hf_tsfm": hf_tsfm}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8").replace("my-account", "ada")):
        if language == "python" and not NOT_RUN.search(code):
            exec(code, names)
        for line in re.findall(r"^(?:\$ )?(hf-tsfm .*)", code, re.MULTILINE):
            # Help is printed only if all the flags exist.
            arguments = shlex.split(line, comments=True)[1:] + ["--help"] * bool(NOT_RUN.search(line))
            if arguments[0] == "pretrain":
                shutil.rmtree("run")
            if arguments[0] == "export":
                # Tracing nano takes a minute, and tests/hub/test_export.py does it.
                tiny_model("dlinear", prediction_length=24).save_pretrained("dlinear")
                arguments[1] = "./dlinear"
            arguments += SHORT_RUN_FLAGS.get(arguments[0], [])
            with pytest.raises(SystemExit) as stop:
                main(arguments)
            assert not stop.value.code, line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "expected_text"),
    [("plan_stock", "beats seasonal naive"), ("watch_a_fleet", "meter-007"), ("train_and_share", "model.safetensors")],
)
def test_an_example_runs_to_its_end(example, expected_text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example, str(tmp_path / "out")])
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
    assert expected_text in capsys.readouterr().out
