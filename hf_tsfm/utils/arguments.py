"""Validation of the boolean arguments of public functions."""

import numpy as np


def validate_booleans(**arguments: object) -> None:
    """Refuse any value but True and False. A string such as "false" would count as true."""
    for name, value in arguments.items():
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {value!r:.80}.")
