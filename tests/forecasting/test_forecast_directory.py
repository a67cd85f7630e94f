import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import hf_tsfm
from hf_tsfm.data.tables import partitioned
from hf_tsfm_cli.app import main
from tests.training.runs import get_loopback_flags

SHOPS, DAYS = 12, 40
SPLITS = {
    "by series": lambda table: table["shop"],
    "by threes": lambda table: table.index // (3 * DAYS),
    "by time": lambda table: table["date"].dt.month,
    "inside series": lambda table: table.index // 70,
    "at random": lambda table: np.random.default_rng(0).integers(5, size=len(table)),
}


@pytest.fixture
def table():
    rows = pd.MultiIndex.from_product(
        [[f"s{n:02d}" for n in range(SHOPS)], pd.date_range("2024-01-01", periods=DAYS)], names=["shop", "date"]
    )
    return rows.to_frame(index=False).assign(sales=np.random.default_rng(0).uniform(1, 9, len(rows)))


def write_directory(table, directory, split="by series"):
    directory.mkdir()
    for name, rows in table.groupby(SPLITS[split](table)):
        rows.to_parquet(directory / f"{name}.parquet")
    return directory


def read_forecasts(output):
    return pd.read_parquet(output).sort_values(["id", "timestamp"], ignore_index=True)


def get_last_weeks(table):
    return table.groupby("shop").tail(7)["sales"].tolist()


@pytest.mark.parametrize("max_values", [100, 10**6])
@pytest.mark.parametrize("split", SPLITS)
def test_each_series_is_forecast_once_from_all_its_rows(table, tmp_path, monkeypatch, split, max_values):
    monkeypatch.setattr(partitioned, "MAX_PARTITION_VALUES", max_values)
    hf_tsfm.forecast_folder(write_directory(table, tmp_path / "in", split), tmp_path / "out", 7, "seasonal-naive")
    actual = read_forecasts(tmp_path / "out")
    assert actual["forecast"].tolist() == pytest.approx(get_last_weeks(table))
    pd.testing.assert_frame_equal(actual, hf_tsfm.forecast(table, 7, "seasonal-naive"))
    assert (
        max(len(pd.read_parquet(part)) // 7 * (DAYS + 7) for part in (tmp_path / "out").glob("part-*")) <= max_values
    )


def test_ids_may_be_hive_partitions_and_be_categories(table, tmp_path):
    table.to_parquet(tmp_path / "hive", partition_cols=["shop"])
    write_directory(table.astype({"shop": "category"}), tmp_path / "categories")
    for name in ("hive", "categories"):
        hf_tsfm.forecast_folder(tmp_path / name, tmp_path / f"{name}-out", 7, "seasonal-naive")
        assert read_forecasts(tmp_path / f"{name}-out")["forecast"].tolist() == pytest.approx(get_last_weeks(table))


def test_a_partition_keeps_the_directory_frequency(table, tmp_path):
    sparse = table[(table["shop"] != "s11") | (table.index % 8 == 7)]
    hf_tsfm.forecast_folder(write_directory(sparse, tmp_path / "in"), tmp_path / "out", 2, "naive")
    assert read_forecasts(tmp_path / "out")["timestamp"].astype(str).tolist() == ["2024-02-10", "2024-02-11"] * SHOPS


def test_a_rerun_does_only_the_missing_partitions(table, tmp_path):
    directory, output = write_directory(table, tmp_path / "in"), tmp_path / "out"
    hf_tsfm.forecast_folder(directory, output, 7, "naive")
    whole, (lost, *kept) = read_forecasts(output), sorted(output.glob("part-*"))
    lost.unlink()
    before = [part.stat().st_ino for part in kept]
    hf_tsfm.forecast_folder(directory, output, 7, "naive")
    assert [part.stat().st_ino for part in kept] == before
    pd.testing.assert_frame_equal(read_forecasts(output), whole)


def test_ranks_share_the_partitions_and_the_last_marks_the_end(table, tmp_path, monkeypatch):
    directory, output = write_directory(table, tmp_path / "in"), tmp_path / "out"
    monkeypatch.setenv("WORLD_SIZE", "3")
    for done, rank in enumerate("201", 1):
        monkeypatch.setenv("RANK", rank)
        hf_tsfm.forecast_folder(directory, output, 7, "seasonal-naive")
        assert read_forecasts(output)["id"].nunique() == 4 * done
        assert (output / "_SUCCESS").exists() == (done == 3)
    assert read_forecasts(output)["forecast"].tolist() == pytest.approx(get_last_weeks(table))


def test_another_job_in_the_same_output_is_refused(table, tmp_path):
    directory, output = write_directory(table, tmp_path / "in"), tmp_path / "out"
    hf_tsfm.forecast_folder(directory, output, 7, "naive")
    with pytest.raises(ValueError, match="other horizon"):
        hf_tsfm.forecast_folder(directory, output, 8, "naive")
    with pytest.raises(ValueError, match="other model"):
        hf_tsfm.forecast_folder(directory, output, 7, "seasonal-naive")
    table[:DAYS].assign(shop="new").to_parquet(directory / "new.parquet")
    with pytest.raises(ValueError, match="other files"):
        hf_tsfm.forecast_folder(directory, output, 7, "naive")
    with pytest.raises(ValueError, match="lies in the input"):
        hf_tsfm.forecast_folder(directory, directory / "out", 7, "naive")
    with pytest.raises(ValueError, match="already holds other files"):
        hf_tsfm.forecast_folder(directory, tmp_path, 7, "naive")


def test_a_invalid_series_is_refused_or_skipped_though_it_fills_a_partition(table, tmp_path):
    table.loc[table["shop"] == "s09", "sales"] = np.nan
    directory = write_directory(table, tmp_path / "in")
    with pytest.raises(ValueError, match="s09"):
        hf_tsfm.forecast_folder(directory, tmp_path / "refused", 7, "naive")
    hf_tsfm.forecast_folder(directory, tmp_path / "out", 7, "naive", on_error="skip")
    assert set(table["shop"]) - set(read_forecasts(tmp_path / "out")["id"]) == {"s09"}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table, directory: table[:DAYS].to_parquet(directory / "copy.parquet"), "s00"),
        (lambda table, directory: table.assign(price=1).to_parquet(directory / "wider.parquet"), "price"),
        (lambda table, directory: (directory / "truncated.parquet").write_bytes(b"PAR1"), "truncated.parquet"),
    ],
)
def test_a_bad_file_is_named(table, tmp_path, corrupt, message):
    corrupt(table, write_directory(table, tmp_path / "in"))
    with pytest.raises(ValueError, match=message):
        hf_tsfm.forecast_folder(tmp_path / "in", tmp_path / "out", 7, "naive")


def test_partitions_share_the_inferred_date_format(table, tmp_path):
    directory = write_directory(table.assign(date=table["date"].dt.strftime("%d/%m/%Y")), tmp_path / "in", "at random")
    hf_tsfm.forecast_folder(directory, tmp_path / "out", 1, "naive")
    assert set(read_forecasts(tmp_path / "out")["timestamp"]) == {pd.Timestamp("2024-02-10")}


@pytest.mark.parametrize(("output", "reader"), [("out", pd.read_parquet), ("out.csv", pd.read_csv)])
def test_the_command_takes_a_directory(table, tmp_path, output, reader):
    directory = write_directory(table, tmp_path / "in")
    with pytest.raises(SystemExit, match="0"):
        main(["forecast", str(directory), "--horizon", "7", "--model", "seasonal-naive", "-o", str(tmp_path / output)])
    assert reader(tmp_path / output)["forecast"].tolist() == pytest.approx(get_last_weeks(table))


@pytest.mark.slow
def test_two_launched_processes_match_one_process(table, tmp_path):
    directory = write_directory(table, tmp_path / "in", "inside series")
    launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", *get_loopback_flags()]
    command = ["-m", "hf_tsfm", "forecast", directory, "--horizon", "7", "--model", "nano", "-o", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", *launch, *command], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    pd.testing.assert_frame_equal(read_forecasts(tmp_path / "out"), hf_tsfm.forecast(table, 7, "nano"), atol=1e-4)


def test_id_that_is_only_in_the_future_table_is_warned_of_once(table, tmp_path):
    future = pd.DataFrame({"shop": [*table["shop"].unique(), "new"], "date": "2024-02-10", "price": 2.0})
    input_directory = write_directory(table.assign(price=table.index % 3), tmp_path / "in")
    with pytest.warns(UserWarning, match="no history") as caught:
        hf_tsfm.forecast_folder(input_directory, tmp_path / "out", 1, "naive", future)
    assert [str(item.message)[-8:] for item in caught if "no history" in str(item.message)] == [": 'new'."]


@pytest.mark.parametrize("fill", ["missing", "zero"])
def test_directory_of_the_previous_release_resumes_unless_its_rules_changed(table, tmp_path, fill):
    arguments = write_directory(table, tmp_path / "in", "by threes"), tmp_path / "out", 7, "seasonal-naive"
    hf_tsfm.forecast_folder(*arguments, point="median", fill=fill)
    manifest = json.loads((path := tmp_path / "out" / "_forecast.json").read_text())
    added_options = ("multivariate", "timezone", "encoding", "delimiter")
    path.write_text(json.dumps({name: value for name, value in manifest.items() if name not in added_options}))
    (tmp_path / "out" / "part-000001.parquet").unlink()
    if fill == "zero":
        with pytest.raises(ValueError, match="other rules for fill"):
            hf_tsfm.forecast_folder(*arguments, fill=fill)
    else:
        hf_tsfm.forecast_folder(*arguments)
        assert read_forecasts(tmp_path / "out")["forecast"].tolist() == pytest.approx(get_last_weeks(table))
