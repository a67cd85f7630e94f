"""The choice of the default model for a table."""

import logging

from ..checkpoints import DEFAULT_MODEL, ModelSource, resolve_model
from ..data.tables import Panel, TableOptions
from ..models import TsfmPreTrainedModel

logger = logging.getLogger(__name__)

DEFAULT_COVARIATE_MODEL = "amazon/chronos-2"


def get_default_model(panel: Panel, options: TableOptions) -> str:
    """Return the name of the most accurate model that takes this table's covariates and groups."""
    needs_groups = panel.covariates or options.past_covariates or options.holidays or options.multivariate
    return DEFAULT_COVARIATE_MODEL if needs_groups else DEFAULT_MODEL


def resolve_table_model(model: ModelSource, panel: Panel, options: TableOptions) -> TsfmPreTrainedModel:
    """Load `model` at the precision and device of `options`. For `None`, load the default for this table."""
    if model is not None:
        return resolve_model(model, options.precision, options.device)
    name = get_default_model(panel, options)
    logger.info(f"Model: {name}, the default {'without' if name == DEFAULT_MODEL else 'with'} covariates or groups.")
    default = resolve_model(name, options.precision, options.device)
    if default.capabilities.covariates == "in_context":
        default.config.average_with_regression = True
    return default
