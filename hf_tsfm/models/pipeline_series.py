"""The pipeline for plain series. Each checkpoint carries it, so it works without this package."""

from inspect import signature
from os import PathLike
from typing import Any

from transformers import Pipeline

from .outputs import Forecast


def forecast_series(model: Any, series: Any, options: dict[str, Any]) -> Forecast:
    """Call `model.forecast`, and refuse by name an option that it does not take, such as one for tables."""
    _, *valid_names = signature(model.forecast).parameters
    if unknown_names := [name for name in options if name not in valid_names]:
        raise ValueError(
            f"{unknown_names[0]} is not a parameter for arrays, which take {', '.join(valid_names)}. For the "
            "parameters of hf_tsfm.forecast, import hf_tsfm and pass a table."
        )
    return model.forecast(series, **options)


class SeriesPipeline(Pipeline):
    """`pipe(series, horizon=24)` takes the arguments of `model.forecast`, and gives its result."""

    _load_tokenizer: Any = False
    _load_processor: Any = False
    _load_image_processor: Any = False
    _load_video_processor: Any = False
    _load_feature_extractor: Any = False

    def __init__(self, model: Any, **options: Any) -> None:
        # When our loader refuses a checkpoint, transformers tries its own class, with random weights if need be.
        if not hasattr(model, "forecast"):
            raise ValueError(
                f"This pipeline runs hf_tsfm's models, not a {type(model).__name__}. Open the checkpoint with "
                "hf_tsfm.load, which reports the cause."
            )
        super().__init__(model, **options)

    def __call__(self, inputs: Any, horizon: int | None = None, **options: Any) -> Any:  # type: ignore[override]
        # The stock call would run a list one item at a time; the model batches it far better.
        options = {**self._forward_params, **options}
        return self._forward(inputs, **(options if horizon is None else {**options, "horizon": horizon}))

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, options, {}

    def preprocess(self, input_: Any, **options: Any) -> Any:
        return input_

    def _forward(self, input_tensors: Any, **options: Any) -> Any:
        return forecast_series(self.model, input_tensors, options)

    def postprocess(self, model_outputs: Any, **options: Any) -> Forecast:
        return model_outputs

    def save_pretrained(self, save_directory: str | PathLike, **kwargs: Any) -> None:
        """The model's checkpoint already holds the pipeline."""
        self.model.save_pretrained(save_directory, **kwargs)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        return self.model.push_to_hub(repo_id, **options)
