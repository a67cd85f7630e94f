import pytest

from tests.corpora import waves, write_subset


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A public subset in three unequal files, a private one, and one of middle size that is held out."""
    root = tmp_path_factory.mktemp("corpus")
    write_subset(root, "m5", waves(9), waves(1, seed=1), waves(3, seed=2))
    write_subset(root, "acme_payroll", [waves(3, seed=3)])
    write_subset(root, "hog", waves(5, period=12, seed=4))
    return root


@pytest.fixture(scope="module", autouse=True)
def disable_plots():
    """Drawing takes longer than a tiny run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_tsfm.training.history.draw_curves", lambda _, path: path.touch())
        patch.setattr("hf_tsfm.hub.cards.draw_examples", lambda *_: None)
        yield
