"""Training windows of several variates, each with a role and a group."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

# The values of the models' `variate_roles` input.
TARGET, PAST_COVARIATE, KNOWN_COVARIATE = range(3)

Array = TypeVar("Array", np.ndarray, Tensor)


class VariateWindows(NamedTuple, Generic[Array]):
    """`values` is (windows, variates, time), with NaN for missing; `roles` and `group_ids` are (windows, variates).

    Variates of one window are related only if they have the same group id.
    """

    values: Array
    roles: Array
    group_ids: Array
