import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_tsfm.data.corpus.catalog import open_corpus
from hf_tsfm.data.corpus.mixture import cap_probabilities, plan_mixture
from hf_tsfm.data.corpus.settings import DataSettings
from tests.corpora import make_labeled_rows, write_subset


def write_empty_corpus(root, sizes):
    """Planning reads no series, so a file of the right size will do for a shard."""
    for name, size in (sizes if isinstance(sizes, dict) else dict.fromkeys(sizes, 100)).items():
        (root / name).mkdir()
        (root / name / "data-00000-of-00001.arrow").write_bytes(name.encode().ljust(size))
    return root


def plan_shares(root, **settings):
    mixture = plan_mixture(DataSettings(data_root=root, **{"held_out": "tails"} | settings))
    return {subset.name: probability for subset, probability in mixture.probabilities.items()}


@given(st.lists(st.integers(1, 10**12), min_size=1, max_size=30), st.floats(0.01, 1))
def test_capped_shares_are_proportional_below_the_cap(sizes, cap):
    sizes, cap = np.array(sizes, float), max(cap, 1 / len(sizes))
    actual = cap_probabilities(sizes, cap)
    assert actual.sum() == pytest.approx(1) and actual.max() <= cap
    below = actual < cap * (1 - 1e-9)
    np.testing.assert_allclose((actual / sizes)[below], (actual / sizes).max())


def test_a_family_is_capped_as_one(tmp_path):
    root = write_empty_corpus(tmp_path, {"era5_1989": 30_000, "era5_1990": 10_000, "m5": 200, "hog": 100})
    assert plan_shares(root, max_share=0.4) == pytest.approx(
        {"era5_1989": 0.3, "era5_1990": 0.1, "m5": 0.4, "hog": 0.2}
    )
    assert plan_shares(root) == pytest.approx({"era5_1989": 0.375, "era5_1990": 0.125, "m5": 1 / 3, "hog": 1 / 6})


def test_weights_go_by_subset_family_or_pattern(tmp_path):
    root = write_empty_corpus(tmp_path, ["era5_1989", "era5_1990", "m4_daily", "m4_hourly", "hog"])
    actual = plan_shares(root, max_share=1, weights={"era5": 2, "era5_1990": 2, "m4_*": 0})
    assert actual == pytest.approx({"era5_1989": 2 / 7, "era5_1990": 4 / 7, "hog": 1 / 7})
    assert plan_shares(root, include="M4_*, hog").keys() == {"m4_daily", "m4_hourly", "hog"}


def test_long_horizon_test_sets_are_excluded_under_their_aliases(tmp_path):
    aliases = """ETTh1 ettm2 ETT-small ett_h1 ETT_15T ett1 electricity electricity_hourly ECL LD2011_2014 jena_weather
        jena_climate_2009_2016 exchange_rate Exchange-Rate exchange national_illness ILI illness cdc_fluview_ilinet
        traffic traffic_hourly traffic_weekly monash_traffic traffic_hourly_dataset"""
    others = {"australian_electricity_demand", "kaggle_web_traffic_weekly", "Q-TRAFFIC", "oikolab_weather", "lettuce"}
    root = write_empty_corpus(tmp_path, [*aliases.split(), *others])
    assert plan_shares(root).keys() == others
    assert plan_shares(root, exclude=["lettuce"]).keys() == others - {"lettuce"}
    assert plan_shares(root, allow_test_sets=True).keys() == {*aliases.split(), *others}


@pytest.mark.parametrize(("freq", "kept"), [("D", True), ("10T", False), ("10min", False)])
def test_jena_weather_is_told_from_lotsas_by_its_step(tmp_path, freq, kept):
    write_subset(write_empty_corpus(tmp_path, ["hog"]), "weather", make_labeled_rows([1]), freq=freq)
    assert ("weather" in plan_shares(tmp_path)) == kept


def test_a_recipe_can_exclude_gift_eval_and_fev_bench(tmp_path):
    gift, fev = {"m4_monthly", "car_parts_with_missing", "kdd_cup_2018"}, {"m5", "gfc14_load", "favorita_sales"}
    root = write_empty_corpus(tmp_path, [*gift, *fev, "LOOP_SEATTLE", "hog"])
    assert plan_shares(root, exclude=["gift-eval"]).keys() == fev | {"hog"}
    assert plan_shares(root, exclude=["fev-bench"]).keys() == gift | {"hog"}


@pytest.mark.parametrize(("benchmark", "kept"), [("gift-eval", {"m5_1D"}), ("fev-bench", {"electricity"})])
def test_a_benchmark_is_excluded_whole_even_where_test_sets_are_allowed(tmp_path, benchmark, kept):
    root = write_empty_corpus(
        tmp_path, ["ETTh1", "ETT_15T", "jena_weather_1H", "electricity", "solar_1W", "m5_1D", "exchange"]
    )
    write_subset(root, "weather", make_labeled_rows([1]), freq="10T")
    assert plan_shares(root, allow_test_sets=True, exclude=[benchmark]).keys() == kept | {"exchange"}


def test_excluding_a_users_own_subset_is_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="Excluded by name: traffic"):
        plan_shares(write_empty_corpus(tmp_path, ["traffic", "hog"]))


def test_a_family_that_shares_a_source_with_training_is_not_held_out(tmp_path):
    root = write_empty_corpus(tmp_path, ["lcl", "london_smart_meters_with_missing", "PEMS07", "largest_2017"])
    assert plan_mixture(DataSettings(data_root=root)).holds_out_tails
    write_empty_corpus(root, {"hog": 1000})
    assert [subset.name for subset in plan_mixture(DataSettings(data_root=root)).held_out] == ["hog"]


@pytest.mark.parametrize(
    "settings", [{"include": "m5"}, {"weights": {"m5": 2}}, {"held_out": "m5"}, {"synthetic_share": 0}]
)
def test_a_forgotten_corpus_is_refused(settings):
    with pytest.raises(ValueError, match="data_root is not set"):
        plan_mixture(DataSettings(**settings))


@pytest.mark.parametrize("families", [2, 3, 11, 40])
def test_whole_families_are_held_out_but_never_the_largest(tmp_path, families):
    sizes = {f"set{number}": 1000 * number for number in range(1, families)} | {"era5_1989": 60, "era5_1990": 60}
    mixture = plan_mixture(DataSettings(data_root=write_empty_corpus(tmp_path, sizes)))
    held, trained = ({subset.family for subset in group} for group in (mixture.held_out, mixture.probabilities))
    assert len(held) == -(-families // 10) and len(held | trained) == families and not held & trained
    assert f"set{families - 1}" in trained and not mixture.holds_out_tails


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": ["gift_evl"]}, "exclude names 'gift_evl'.*Did you mean 'gift-eval'"),
        ({"weights": {"hogg": 2}}, "weights names 'hogg'.*Did you mean 'hog'"),
        ({"held_out": ["ETTh1"]}, "ETTh1 is excluded"),
        ({"held_out": ["hog", "elf"]}, "Every subset is held out"),
        ({"include": ["ETTh1"]}, "No subset .* allow_test_sets"),
    ],
)
def test_a_mixture_that_is_inconsistent_is_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        plan_shares(write_empty_corpus(tmp_path, ["hog", "elf", "ETTh1"]), **settings)


def test_a_missing_or_empty_corpus_is_refused(tmp_path):
    with pytest.raises(ValueError, match="neither a directory nor"):
        plan_shares(tmp_path / "absent")
    with pytest.raises(ValueError, match="There is no subset"):
        plan_shares(tmp_path)


def test_only_public_subsets_are_labelled_by_name(tmp_path):
    root = write_empty_corpus(tmp_path, ["era5_1989", "acme_payroll", "open_data", "hospital"])
    (root / "hospital" / "private").touch()
    (root / "index.csv").write_text("subset,publisher\nopen_data,Some Agency\nacme_payroll,\n")
    labels = {subset.name: subset.label for subset in open_corpus(str(root)).subsets}
    assert {name for name, label in labels.items() if label == name} == {"era5_1989", "open_data"}
    assert labels["hospital"].startswith("sha256:") and labels["hospital"] != labels["acme_payroll"]
