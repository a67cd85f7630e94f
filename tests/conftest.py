import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Some tests call transformers directly, where an inherited timeout of 25 days or more overflows in the HTTP client.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
# At the default threshold, the garbage collector takes a quarter of the time that imports and graph tracing do.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if "slow" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """`Trainer` collects garbage as it starts, and traversing every imported object takes longer than a tiny run."""
    gc.freeze()
    try:
        return (yield)
    finally:
        gc.unfreeze()


@pytest.fixture(scope="session")
def data_root():
    """The directory of real data, with ltsf/, study/, corpus/ and wild/ in it."""
    if not os.environ.get("HF_TSFM_DATA"):
        pytest.skip("needs real data: set HF_TSFM_DATA")
    return Path(os.environ["HF_TSFM_DATA"]).resolve()
