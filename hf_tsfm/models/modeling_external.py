"""`ExternalModel`: any forecasting function, behind the interface of a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike

from .capabilities import ModelCapabilities
from .configuration_base import DECILES, TsfmConfig
from .context_windows import ContextWindows
from .forecast_mixin import CPU_BATCH_VALUES
from .modeling_base import TsfmPreTrainedModel
from .outputs import Prediction
from .request import SeriesError
from .scaling import interpolate_gaps

QuantileFunction = Callable[[list[np.ndarray], int, list[float]], ArrayLike]


class TsfmExternalConfig(TsfmConfig):
    """The settings of an external model.

    Args:
        missing: `interpolate` fills the gaps of a series before the function sees it. `keep` passes them as NaN.
        supports_any_quantile_level: Whether the function is asked for requested levels besides `quantile_levels`.
        takes_groups: Whether the model reads a group of targets and covariates in context.
    """

    model_type = "tsfm_external"
    choices: ClassVar[dict[str, tuple[str, ...]]] = {"missing": ("interpolate", "keep")}

    quantile_levels: Sequence[float] | None = DECILES
    missing: str = "interpolate"
    supports_any_quantile_level: bool = True
    takes_groups: bool = False

    @property
    def capabilities(self) -> ModelCapabilities:
        return replace(
            super().capabilities,
            supports_any_quantile_level=self.supports_any_quantile_level,
            variates="any" if self.takes_groups else "independent",
            covariates="in_context" if self.takes_groups else "none",
            has_fixed_window=False,
            is_trainable=False,
        )


class ExternalModel(TsfmPreTrainedModel):
    """A model that calls `predict_quantiles(series, horizon, quantile_levels)`.

    The function takes a list of 1-D float64 arrays, each ending at its cutoff, and returns (batch, horizon, levels).
    It must forecast each array by itself: in a backtest, one may hold the future of another. The levels always
    include the deciles, from which the mean is estimated.

    Args:
        name: The name in results and error messages; by default the function's.
        context_length: The maximum length of an array.
        missing: `interpolate` fills gaps before the call. `keep` passes them as NaN.
    """

    config: TsfmExternalConfig

    def __init__(
        self,
        predict_quantiles: QuantileFunction,
        name: str | None = None,
        context_length: int = 8192,
        missing: str = "interpolate",
    ) -> None:
        if not callable(predict_quantiles):
            raise ValueError(f"predict_quantiles must be a function, not {predict_quantiles!r}.")
        super().__init__(TsfmExternalConfig(context_length=context_length, missing=missing))
        self.config.name_or_path = self.name_or_path = name or getattr(predict_quantiles, "__name__", "external")
        # transformers reads a model's device and dtype from its parameters.
        self.anchor = torch.nn.Parameter(torch.zeros(0), requires_grad=False)
        self.post_init()
        self.predict_quantiles = predict_quantiles
        self.eval()

    def save_pretrained(self, *args: Any, **options: Any) -> NoReturn:
        raise ValueError(f"The model {self.name_or_path!r} runs outside hf_tsfm, so a checkpoint cannot hold it.")

    def _get_native_levels(self, levels: Sequence[float] | None) -> list[float]:
        extra_levels = levels if levels and self.config.supports_any_quantile_level else ()
        return sorted({*(self.config.quantile_levels or ()), *extra_levels})

    def _predict(
        self, windows: ContextWindows, horizon: int, levels: Sequence[float] | None
    ) -> Iterator[tuple[np.ndarray, Prediction]]:
        levels, native_levels = list(levels or ()), list(self.config.quantile_levels or ())
        for indices in windows.iter_batches((windows.lengths + horizon) * len(windows.roles), CPU_BATCH_VALUES // 8):
            batch = windows[indices]
            # The function may fit a network of its own.
            with torch.inference_mode(False):
                quantiles = self._compute_quantiles(batch, horizon, levels)
            if not (is_finite := np.isfinite(quantiles).all(axis=(1, 2, 3))).all():
                group = batch.request.groups[batch.forecast_indices[is_finite.argmin()]]
                raise SeriesError(int(group), f"got a forecast that is not finite from {self.name_or_path!r}")
            tensor = torch.from_numpy(quantiles)
            native_quantiles = tensor[..., [levels.index(level) for level in native_levels]]
            mean = Prediction.from_quantiles(native_quantiles, native_levels).mean
            yield indices, Prediction.from_quantiles(tensor, levels)._replace(mean=mean)

    def _compute_quantiles(self, windows: ContextWindows, horizon: int, levels: list[float]) -> np.ndarray:
        """Return (windows, horizon, targets, levels) in float64."""
        past = windows.to_padded_tensor()[:, 0]
        rows = (interpolate_gaps(past) if self.config.missing == "interpolate" else past).numpy()
        series = [row[-length:] for row, length in zip(rows, windows.lengths, strict=True)]
        result = self.predict_quantiles(series, horizon, list(levels))
        expected = f"The model {self.name_or_path!r} must return (batch, horizon, levels)"
        try:
            quantiles = np.asarray(result.detach().cpu().double() if torch.is_tensor(result) else result, np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{expected} as an array of numbers: {error}") from error
        if quantiles.shape != (shape := (len(rows), horizon, len(levels))):
            raise ValueError(f"{expected}, the shape {shape}, not {quantiles.shape}.")
        return quantiles[:, :, None].copy()
