"""Classify subsets by name: their family, their membership of LOTSA, and the benchmarks that test on them."""

import re
from fnmatch import fnmatchcase

LONG_HORIZON = "long-horizon"

# Patterns over normalized names. A benchmark may add a frequency to a name, as in ETT_15T.
FREQUENCY = r"(\d*(t|min|minutes|h|d|w|m)|hourly|daily|weekly)?"
ETT = rf"ett(small)?([hm]?[12]|[hm])?{FREQUENCY}|electricitytransformer.*"
ELECTRICITY = rf"(uci)?electricity(nips|load.*|{FREQUENCY})|ecl|ld20112014"
JENA = r"(jena|mpi|maxplanck)(weather|climate|roof).*|jena|weatherjena"
IN_GIFT_AND_FEV = (
    rf"{ETT}|{JENA}|bizitobs.*|(loopseattle|mdense|sztaxi|hospital|restaurant|hierarchicalsales|solar){FREQUENCY}"
)
TEST_SETS = {
    LONG_HORIZON: rf"{ETT}|{ELECTRICITY}|{JENA}|exchange(rates?)?(nips)?"
    r"|(national)?(illness|ili)|(cdc)?(fluview)?ilinet|(sanfrancisco|sf)?traffic(hourly|weekly|nips)?",
    "gift-eval": rf"{IN_GIFT_AND_FEV}|{ELECTRICITY}|m4(yearly|quarterly|monthly|weekly|daily|hourly)?|bitbrains.*"
    rf"|(coviddeaths|usbirths|saugeen(day)?|temperaturerain|kddcup2018|carparts){FREQUENCY}",
    "fev-bench": rf"{IN_GIFT_AND_FEV}|(m5|kdd(cup)?2022|fredmd){FREQUENCY}|favorita.*|(proenfo)?gfc(12|14|17)(load)?",
}
# The subsets that one of these matches come from the same meters, sensors or pages.
SHARED_SOURCES = (
    r"lcl|londonsmartmeters",
    r"elecdemand|australianelectricitydemand",
    r"pems.*|largest|losloop|traffic(hourly|weekly)",
    r"beijingair(quality)?|chinaairquality|kddcup2018",
    r"weather|temperaturerain",
    r"(kaggle|extended)webtraffic.*|wikirollingnips",
    r"nn5.*",
    r"ubertlc.*",
    r"subseasonal.*",
    r"favorita.*",
)

LOTSA_FAMILIES = """
    alibaba_cluster_trace_2018 australian_electricity_demand azure_vm_traces_2017 bdg-2_bear bdg-2_fox bdg-2_panther
    bdg-2_rat beijing_air_quality BEIJING_SUBWAY_30MIN bitcoin_with_missing borealis borg_cluster_data_2011
    buildings_900k bull car_parts_with_missing cdc_fluview_ilinet cdc_fluview_who_nrevss china_air_quality
    cif_2016_12 cif_2016_6 cmip6 cockatoo covid19_energy covid_deaths covid_mobility elecdemand elf era5
    extended_web_traffic_with_missing favorita_sales favorita_transactions fred_md gfc12_load gfc14_load gfc17_load
    godaddy hierarchical_sales hog hospital HZMETRO ideal kaggle_web_traffic_weekly kdd2022
    kdd_cup_2018_with_missing largest lcl london_smart_meters_with_missing LOOP_SEATTLE LOS_LOOP m1_monthly
    m1_quarterly m1_yearly m4_daily m4_hourly m4_monthly m4_quarterly m4_weekly m4_yearly m5 M_DENSE
    monash_m3_monthly monash_m3_other monash_m3_quarterly monash_m3_yearly nn5_daily_with_missing nn5_weekly
    oikolab_weather pdb pedestrian_counts PEMS03 PEMS04 PEMS07 PEMS08 PEMS_BAY project_tycho Q-TRAFFIC
    residential_load_power residential_pv_power restaurant rideshare_with_missing saugeenday sceaux SHMETRO smart
    solar_power spain subseasonal subseasonal_precip sunspot_with_missing SZ_TAXI taxi_30min
    temperature_rain_with_missing tourism_monthly tourism_quarterly tourism_yearly traffic_hourly traffic_weekly
    uber_tlc_daily uber_tlc_hourly us_births vehicle_trips_with_missing weather wiki-rolling_nips
    wind_farms_with_missing wind_power
"""


def get_family(name: str) -> str:
    """Nested subsets belong to their top directory, and LOTSA's three largest datasets are split by year."""
    return re.sub(r"^(era5|cmip6|largest)_\d{4}$", r"\1", name.partition("/")[0])


def get_source(family: str) -> str:
    """Return a key that is equal for families known to come from the same measurements."""
    return next((source for source in SHARED_SOURCES if re.fullmatch(source, _normalize(family))), family)


def is_in_lotsa(name: str) -> bool:
    return get_family(name) in LOTSA_FAMILIES.split()


def matches_pattern(name: str, pattern: str) -> bool:
    """Whether `pattern`, a benchmark or a case-insensitive name, family or glob, selects the subset `name`."""
    if pattern in TEST_SETS:
        return any(re.fullmatch(TEST_SETS[pattern], _normalize(part)) for part in name.split("/"))
    spellings = (name.lower(), get_family(name).lower())
    return name == pattern or any(fnmatchcase(spelling, pattern.lower()) for spelling in spellings)


def may_be_jena_weather(name: str) -> bool:
    """The benchmarks' set and LOTSA's daily Australian one are both called just "weather"."""
    return _normalize(get_family(name)) in ("weather", "wth")


def _normalize(name: str) -> str:
    """Remove case, punctuation, and the prefixes and suffixes that archives add."""
    letters = re.sub(r"[^a-z0-9]", "", name.lower())
    return re.sub(
        r"^(monash|ltsf|lsf|autoformer)|(with(out)?missing(values)?|dataset|data|csv|train|test)+$", "", letters
    )
