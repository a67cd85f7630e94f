"""Run Chronos-3 and Chronos-Bolt checkpoints through the optional chronos-forecasting package."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..models import ExternalModel, VariateRole
from ..models.context_windows import ContextWindows
from ..utils.progress import disable_progress_bars
from .files import CheckpointFiles

PIPELINE_CLASSES = ("Chronos3Pipeline", "ChronosBoltPipeline")


class ChronosPackageModel(ExternalModel):
    """A pipeline of the chronos-forecasting package, as an external model. It computes in float32."""

    def __init__(self, pipeline: Any, name: str) -> None:
        super().__init__(pipeline.predict, name, pipeline.model_context_length, missing="keep")
        self.config.update(
            {
                "prediction_length": pipeline.model_prediction_length,
                "quantile_levels": pipeline.quantiles,
                "supports_any_quantile_level": False,
                "takes_groups": type(pipeline).__name__ == "Chronos3Pipeline",
            }
        )
        self.config.check_settings()
        # As a submodule, the network follows this model to a device, and into its digest.
        self.network = pipeline.model

    def _compute_quantiles(self, windows: ContextWindows, horizon: int, levels: list[float]) -> np.ndarray:
        past = windows.to_padded_tensor().float()
        predict: Callable[..., Any] = self.predict_quantiles
        if not self.config.takes_groups:
            return predict(past[:, 0], horizon).mT[:, :, None].double().cpu().numpy()
        future, inputs = windows.get_known_future(horizon).float(), []
        covariates = range(windows.target_count, len(windows.roles))
        known_covariates = [index for index in covariates if windows.roles[index] == VariateRole.KNOWN_COVARIATE]
        for context, ahead, length in zip(past, future, windows.lengths.tolist(), strict=True):
            inputs.append(
                {
                    "target": context[: windows.target_count, -length:],
                    "past_covariates": {str(index): context[index, -length:] for index in covariates},
                    "future_covariates": {str(index): ahead[index] for index in known_covariates},
                }
            )
        # Cross-learning would let one window of a backtest read another's future. The shared layer applies the clamp.
        outputs = predict(inputs, horizon, cross_learning=False, clip_nonnegative=False)
        return torch.stack(outputs).permute(0, 3, 1, 2).double().cpu().numpy()


def is_chronos_package_checkpoint(settings: dict[str, Any]) -> bool:
    return settings.get("chronos_pipeline_class") in PIPELINE_CLASSES


def load_chronos_package_checkpoint(files: CheckpointFiles, settings: dict[str, Any]) -> ChronosPackageModel:
    try:
        import chronos

        pipeline_class = getattr(chronos, settings["chronos_pipeline_class"])
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"{files.name} needs chronos-forecasting 3 or later: pip install 'hf-tsfm[chronos]'."
        ) from error
    with disable_progress_bars():
        pipeline = pipeline_class.from_pretrained(files.name, dtype=torch.float32, **files.hub_options)
    return ChronosPackageModel(pipeline, files.name)
