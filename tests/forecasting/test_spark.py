"""`forecast_spark` in local mode and `forecast_ray` on a local cluster, against one process's forecasts."""

import os
import pickle
import shutil
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import hf_tsfm
from hf_tsfm.forecasting import cluster
from tests.tiny import tiny_model

OPTIONS = {"id_column": ["store", "item"], "fill": "zero"}


def create_sales():
    """Return more series than the sample holds. Zero rows are absent, and only one series has the table's last day."""
    generator = np.random.default_rng(0)
    index = [["north", "south"], range(40), pd.date_range("2024-03-01", periods=60, unit="us")]
    table = pd.MultiIndex.from_product(index).to_frame(index=False, name=["store", "item", "day"])
    table["units"] = generator.poisson(2, len(table)).astype(float)
    table = table[(table["units"] > 0) & (table["day"] < "2024-04-25")]
    last_sale = pd.DataFrame({"store": ["south"], "item": 17, "day": pd.Timestamp("2024-04-29"), "units": 3.0})
    return pd.concat([table, last_sale]).sample(frac=1, random_state=0, ignore_index=True)


def assert_equal_forecasts(actual, expected):
    actual, expected = (frame.sort_values(["id", "timestamp"], ignore_index=True) for frame in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4, check_dtype=False)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    tiny_model("patchtst").save_pretrained(directory := tmp_path_factory.mktemp("model"))
    return directory


def plan_job(table, model, **options):
    """Plan a job on a table of three batches, as an engine would."""
    batches = [pa.table(batch) for batch in pa.table(table).to_batches(len(table) // 3 + 1)]

    def map_and_collect(function, _):
        return pa.concat_tables(map(function, batches))

    options = hf_tsfm.data.tables.TableOptions.from_keywords(**options)
    return cluster._plan_job(batches[0], map_and_collect, 7, model, None, False, 4, 1, options)


def test_partitions_share_the_tables_end_and_one_loaded_model(model_directory, monkeypatch):
    forecaster, loads = plan_job(table := create_sales(), model_directory, **OPTIONS), []
    load = cluster.resolve_table_model
    monkeypatch.setattr(cluster, "resolve_table_model", lambda *args: loads.append(args) or load(*args))
    rows = forecaster.assign_partitions(pa.table(table)).to_pandas()
    frames = [
        pickle.loads(pickle.dumps(forecaster)).forecast(pa.table(group.reset_index(drop=True))).to_pandas()
        for _, group in rows.groupby(cluster.PARTITION_COLUMN)
    ]
    assert (len(frames), len(loads)) == (4, 1) and pd.concat(frames)["timestamp"].min() == pd.Timestamp("2024-04-30")
    assert_equal_forecasts(pd.concat(frames), hf_tsfm.forecast(table, 7, model_directory, **OPTIONS))


def test_missing_id_column_and_loaded_model_are_rejected():
    with pytest.raises(ValueError, match="id_column is required"):
        plan_job(create_sales(), "naive")
    with pytest.raises(ValueError, match="a directory that workers can load"):
        plan_job(create_sales(), hf_tsfm.load("naive"), **OPTIONS)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="needs Java on PATH")
def test_spark_forecasts_equal_single_process_forecasts(model_directory, tmp_path, monkeypatch):
    from pyspark.sql import SparkSession

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    # Local midnights across a clock change are regular only in the session's time zone.
    table = create_sales()
    table["day"] = table["day"].dt.tz_localize("Europe/Berlin")
    table.to_parquet("sales.parquet")
    settings = {"spark.ui.enabled": "false", "spark.sql.session.timeZone": "Europe/Berlin"}
    with SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as spark:
        frame = spark.read.parquet("sales.parquet")
        actual = cluster.forecast_spark(frame, 7, model_directory, partition_count=3, **OPTIONS).toArrow().to_pandas()
    actual["timestamp"] = actual["timestamp"].dt.tz_convert("Europe/Berlin")
    assert_equal_forecasts(actual, hf_tsfm.forecast(table, 7, model_directory, **OPTIONS))


@pytest.mark.slow
def test_ray_forecasts_equal_single_process_forecasts(model_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # At Ray's default priority, workers starve while other tests run.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    # Without cluster mode, Ray binds and advertises only the loopback address.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Without this file, Ray queries cloud metadata services at start-up, even with usage statistics disabled.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    import ray

    (table := create_sales()).to_parquet(path := tmp_path / "sales.parquet")
    with ray.init(
        "local", num_cpus=2, include_dashboard=False, object_store_memory=2**28, _node_ip_address="127.0.0.1"
    ):
        dataset = ray.data.read_parquet(os.fspath(path), override_num_blocks=2)
        actual = pd.DataFrame(cluster.forecast_ray(dataset, 7, model_directory, **OPTIONS).take_all())
    assert_equal_forecasts(actual, hf_tsfm.forecast(table, 7, model_directory, **OPTIONS))
