"""What a fit or a comparison may replace in its directory, and what it must keep."""

import json

import pytest

import hf_tsfm
from tests.tiny import tiny_model
from tests.training.tables import QUICK, have_equal_weights, shops

pytestmark = pytest.mark.filterwarnings("ignore:.*(loses to seasonal naive|did not beat)")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_directory_is_bound_to_its_data_and_settings(tmp_path):
    arguments = {"table": shops(100), "horizon": 16, "model": tiny_model("timesfm"), "lora": True, **QUICK}
    first = hf_tsfm.fit(output_dir=tmp_path, **arguments)
    modification_time = (tmp_path / "model.safetensors").stat().st_mtime_ns
    renamed = arguments["table"].rename(columns={"sales": "units"})
    assert have_equal_weights(hf_tsfm.fit(output_dir=tmp_path, **arguments | {"table": renamed}), first)
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == modification_time

    changes = {"table": shops(101), "horizon": 8, "model": tiny_model("timesfm", 1), "lora": False, "time_limit": 9}
    for name, value in changes.items():
        with pytest.raises(ValueError, match=r"other data or settings.*--overwrite"):
            hf_tsfm.fit(output_dir=tmp_path, **arguments | {name: value})
    with pytest.raises(ValueError, match="Too little data"):
        hf_tsfm.fit(output_dir=tmp_path, overwrite=True, **arguments | {"table": shops(20)})
    assert have_equal_weights(hf_tsfm.load(tmp_path), first)

    hf_tsfm.fit(output_dir=tmp_path, overwrite=True, **arguments | {"lora": False})
    assert json.loads((tmp_path / "config.json").read_text())["provenance"]["fits"][-1]["method"] == "full"
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize("name", ["losses.py", "config.json", "README.md", "candidates", "checkpoint-2", "run.json"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_that_no_run_wrote_is_never_replaced(name, overwrite, tmp_path):
    (tmp_path / name).write_text("{}")
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match=rf"no run wrote.*{name}|{name}.*no run wrote"):
        hf_tsfm.fit(shops(100), 7, "dlinear", tmp_path, overwrite=overwrite, **QUICK)
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": "one"}'])
def test_a_damaged_run_record_is_refused(content, tmp_path):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(ValueError, match=r"run\.json is damaged"):
        hf_tsfm.fit(shops(100), 7, "dlinear", tmp_path, **QUICK)


def test_overwriting_removes_the_files_of_the_previous_run_and_no_others(tmp_path):
    hf_tsfm.fit(shops(100), 7, "dlinear", tmp_path, **QUICK)
    (tmp_path / "notes.py").write_text("user file")
    hf_tsfm.fit(shops(100), 7, "nhits", tmp_path, overwrite=True, **QUICK)
    assert hf_tsfm.load(tmp_path).config.model_type == "tsfm_nhits"
    assert (tmp_path / "notes.py").read_text() == "user file"
    assert not any(path.is_dir() or path.name == "modeling_dlinear.py" for path in tmp_path.iterdir())


@pytest.mark.parametrize("learning_rate", [100.0, 1e30])
@pytest.mark.parametrize("is_fine_tuning", [False, True])
def test_an_overwriting_fit_that_diverges_keeps_the_previous_run(is_fine_tuning, learning_rate, tmp_path):
    arguments = {"table": shops(100), "horizon": 16, "output_dir": tmp_path, **QUICK}
    previous = hf_tsfm.fit(model="dlinear", **arguments)
    files, source = read_files(tmp_path), tiny_model("patchtst") if is_fine_tuning else "patchtst"
    with pytest.raises(ValueError, match="lower learning_rate"):
        hf_tsfm.fit(model=source, overwrite=True, learning_rate=learning_rate, **arguments)
    assert files.items() <= read_files(tmp_path).items()
    assert have_equal_weights(hf_tsfm.fit(model="dlinear", **arguments), previous)


def test_a_full_disk_while_saving_the_result_keeps_the_previous_run(tmp_path):
    resource = pytest.importorskip("resource")
    previous = hf_tsfm.fit(shops(100), 7, "dlinear", tmp_path, **QUICK)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="is the disk full"):
            hf_tsfm.fit(shops(100), 16, tiny_model("patchtst"), tmp_path, overwrite=True, **QUICK)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert have_equal_weights(hf_tsfm.load(tmp_path), previous)


@pytest.mark.filterwarnings("ignore:.*is left out")
@pytest.mark.parametrize(
    "changes",
    [
        {"models": ["dlinaer"]},
        {"models": ["absent+lora", "naive+full"]},
        {"models": [tiny_model("cats", num_input_channels=2)]},
        {"windows": 99},
    ],
)
def test_an_overwriting_comparison_that_is_refused_changes_no_file(changes, tmp_path):
    arguments = {"table": shops(100), "horizon": 6, "models": ["dlinear"], "max_steps": 2, "output_dir": tmp_path}
    hf_tsfm.compare(**arguments)
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match=r"Every model failed|windows=99"):
        hf_tsfm.compare(**arguments | changes, overwrite=True)
    assert read_files(tmp_path) == files


@pytest.mark.filterwarnings("ignore:.*is left out")
def test_rerunning_a_finished_comparison_after_its_winner_moved_changes_no_file(tmp_path):
    hf_tsfm.fit(shops(300, seed=3), 6, "dlinear", tmp_path / "winner", max_steps=30, learning_rate=0.01)
    arguments = {"table": shops(200), "horizon": 6, "models": [tmp_path / "winner", "naive"], "ensemble": False}
    assert hf_tsfm.compare(**arguments, output_dir=tmp_path / "run").best == str(tmp_path / "winner")
    files = read_files(tmp_path / "run")
    (tmp_path / "winner").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="has since moved"):
        hf_tsfm.compare(**arguments, output_dir=tmp_path / "run")
    assert read_files(tmp_path / "run") == files
