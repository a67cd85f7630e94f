"""TimesFM-X: prefix sharing with covariates, causality and the ridge input."""

import numpy as np
import pandas as pd
import pytest
import torch

from hf_tsfm import ForecastRequest, TsfmTimesFmXConfig, TsfmTimesFmXForPrediction, load
from hf_tsfm.models.timesfmx_tokens import Regression, TokenStatistics

ROLES = np.array([0, 0, 1, 2, 2])
LENGTH = 500


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = TsfmTimesFmXConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=2, max_direct_horizon=160)
    model = TsfmTimesFmXForPrediction(config).eval()
    with torch.no_grad():
        model.network.head.weight.normal_(std=0.1)
    return model


@pytest.fixture
def group():
    values = np.random.default_rng(0).normal(size=(len(ROLES), LENGTH)).cumsum(1)
    values[0, 50:60] = values[3, 90:93] = np.nan
    return values


def predict(model, group, cutoffs, horizon, **arguments):
    layout = {"offsets": np.arange(len(group) + 1) * LENGTH, "group_offsets": [0, len(group)], "roles": ROLES}
    request = ForecastRequest(
        values=group.ravel(), groups=[0] * len(cutoffs), cutoffs=cutoffs, horizon=horizon, **(layout | arguments)
    )
    return model.predict(request).quantiles


@pytest.mark.parametrize("horizon", [5, 64, 65, 150])
def test_cutoffs_with_covariates_share_one_pass_and_equal_separate_forecasts(model, group, horizon):
    cutoffs, token_counts = [100, 132, 260, 116], []
    hook = model.network.embedding.register_forward_hook(
        lambda _, inputs, __: token_counts.append(inputs[0].shape[:2])
    )
    with hook:
        shared = predict(model, group, cutoffs, horizon)
    assert token_counts[0] == (len(ROLES), 17) and len(token_counts) == 1 + (horizon > 64)
    separate = np.concatenate([predict(model, group, [cutoff], horizon) for cutoff in cutoffs])
    np.testing.assert_allclose(shared, separate, atol=1e-4 * np.nanstd(group[:2, :100], axis=1).min())


@pytest.mark.parametrize("horizon", [5, 100])
def test_cutoffs_with_one_encoding_of_categories_share_a_pass(model, group, horizon):
    roles, cutoffs, encoding_ends, shapes = [0, 1, 1, 2, 2], [100, 132, 260, 276], [80, 80, 80, 270], []
    group[4] = codes = np.arange(LENGTH) % 3 + (np.arange(LENGTH) > 120)
    arguments = {"roles": roles, "is_categorical": np.arange(5) == 4, "encoding_ends": encoding_ends}
    with model.network.embedding.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape)):
        shared = predict(model, group, cutoffs, horizon, **arguments)
    assert shapes[0][0] == 2 * len(roles)
    for actual, cutoff, end in zip(shared, cutoffs, encoding_ends, strict=True):
        deviations = pd.Series(group[0, :end] - np.nanmean(group[0, :end])).groupby(codes[:end])
        group[4] = pd.Series(codes).map(deviations.sum() / (deviations.count() + 1)).fillna(0)
        np.testing.assert_allclose(actual, predict(model, group, [cutoff], horizon, roles=roles)[0], atol=1e-3)


@pytest.mark.parametrize("horizon", [5, 100, 200])
def test_only_known_covariates_within_the_horizon_are_read_after_the_cutoff(model, group, horizon):
    expected = predict(model, group, [100, 260], horizon)[:2]
    group[:3, 100:] += 50
    group[3:, 100 + horizon :] += 50
    np.testing.assert_allclose(predict(model, group, [100, 260], horizon)[:2], expected, atol=1e-4)
    group[3, 100 + horizon - 1] += 50
    assert np.abs(predict(model, group, [100, 260], horizon)[:2] - expected).max() > 1e-2


@pytest.mark.parametrize("horizon", [5, 100, 200])
def test_forward_on_a_padded_bundle_agrees_with_predict(model, group, horizon):
    bundle = torch.tensor(np.vstack([group, group[:1] ** 2])).T[None]
    past = torch.nn.functional.pad(bundle[:, :101], (0, 0, 40, 0), value=torch.nan)
    past[0, :40, -1] = 1
    layout = {"variate_roles": torch.tensor([[*ROLES, 0]]), "group_ids": torch.tensor([[0] * len(ROLES) + [1]])}
    with torch.no_grad():
        quantiles = model(past, bundle[:, 101 : 101 + horizon], **layout).quantiles[0].transpose(0, 1)
    np.testing.assert_allclose(quantiles[:2], predict(model, group, [101], horizon), atol=1e-4)
    alone = model.forecast([past[0, :, -1]], horizon, non_negative="no").quantiles
    np.testing.assert_allclose(quantiles[-1:], alone, atol=1e-3)


def test_a_univariate_forecast_does_not_depend_on_the_horizon(model, group):
    longest = model.forecast(group[:2], 160).quantiles
    for horizon in (1, 64, 65, 97):
        np.testing.assert_allclose(model.forecast(group[:2], horizon).quantiles, longest[:, :horizon], atol=1e-4)


def test_the_ridge_input_recovers_coefficients_under_level_shifts_and_in_any_units():
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(2, 1600)) * [[1e-9], [1e6]] + [[0], [1e9]]
    target = 3e9 * covariates[0] - 2e-6 * covariates[1] + 100 * rng.normal(size=100).repeat(16)
    patches = torch.tensor(np.vstack([target, covariates])).view(1, 3, 100, 16)
    regression = Regression(torch.tensor([[1, 2]]), torch.ones(1, 1, 2, dtype=torch.bool))
    coefficients = TokenStatistics.estimate(patches, regression).coefficients[0, 0]
    np.testing.assert_allclose(coefficients[-1], [3e9, -2e-6], rtol=0.02)


def test_a_wide_group_regresses_on_its_known_covariates_only(model):
    values = torch.randn(1, 40, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    roles = torch.tensor([[2, *[0] * 18, 2]])
    request = ForecastRequest(
        values=values[0].T.flatten().numpy(),
        offsets=np.arange(21) * 40,
        group_offsets=[0, 20],
        roles=roles[0].numpy(),
        groups=[0],
        cutoffs=[32],
        horizon=8,
    )
    with torch.no_grad():
        point = model(values[:, :32], values[:, 32:], variate_roles=roles).point[0, :, 1:-1].T
    np.testing.assert_allclose(point, model.predict(request).point, atol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("history", [[1] + [0] * 32, [1, 0, 1] + [0] * 25 + [4, 0, 0, 0, 0]])
def test_the_outer_quantiles_of_a_sparse_series_are_bounded_by_the_inner_ones(history, sign):
    values = sign * np.array(history)
    quantiles = load("nano", device="cpu").forecast([values], 6, [0.01, 0.05, 0.95, 0.99]).quantiles
    distances = np.abs(quantiles - values.mean()) / values.std()
    assert distances.max() < max(20.01, 4.1 * distances[..., 1:3].max())
