"""The base class of every model: its forward pass, and saving and loading through transformers."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import cached_file

from .configuration_base import PIPELINE_TASK, UNUPLOADED_VOCABULARY_FILE, VOCABULARY_FILE, TsfmConfig
from .context_windows import iter_context_windows
from .features import Features
from .forecast_mixin import ForecastMixin, evaluation_mode, get_batch_budget
from .outputs import ForwardResult, TsfmOutput
from .pipeline_series import SeriesPipeline
from .quantiles import fix_quantile_crossing
from .request import ForecastRequest, SeriesError
from .scaling import can_read_values, get_widest_float_dtype
from .series_arrays import SeriesInput, flatten_series, split_channels


class TsfmPreTrainedModel(ForecastMixin, PreTrainedModel):
    """A subclass defines `_forward_window`, one forward pass of its network, and inherits the rest."""

    config: TsfmConfig
    main_input_name = "past_values"
    input_modalities = "time"
    supports_gradient_checkpointing = True
    _auto_class: Any = "AutoModel"
    # Set by `fit` while it fine-tunes: only the horizon of `future_values` matters, so a loss may ignore others.
    trains_one_horizon = False

    def __init__(self, config: TsfmConfig) -> None:
        # `from_pretrained` sets its overrides after the config has validated itself.
        config.check_settings()
        super().__init__(config)

    def forward(
        self,
        past_values: Tensor,
        future_values: Tensor | None = None,
        return_loss: bool = True,
        past_features: Tensor | None = None,
        future_features: Tensor | None = None,
        static_features: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Predict `prediction_length` steps, or as many as `future_values` has if that is fewer.

        Returns a `TsfmOutput`, or its tuple. Values are validated in eager mode on the CPU only, so that the pass has
        no data-dependent branch when it is compiled, exported or run on an accelerator.

        Args:
            past_values: (batch, time, channels). NaN is missing.
            future_values: (batch, steps, channels), the targets of the loss. NaN is left out of it.
            return_loss: Whether to compute the loss. `Trainer` reads this default, and so reports an evaluation loss.
            past_features: (batch, time, covariates), for a model that takes any: the known ones, then the past ones.
            future_features: (batch, steps, known covariates).
            static_features: (batch, static covariates).
        """
        past, features = self._prepare_past(past_values, past_features, future_features, static_features)
        future, step_count = None, self.config.prediction_length
        if future_values is None:
            validate_observed(past)
        else:
            future = self._prepare_future(future_values, past)
            step_count = min(step_count, future.shape[-1])
        with self._capture_hidden_states(output_hidden_states, output_attentions) as hidden_states:
            result = self._forward_window(past, future if return_loss else None, features)
        if return_loss and (loss := self._compute_auxiliary_loss(past)) is not None:
            result = result._replace(loss=loss if result.loss is None else loss + result.loss)
        return self._build_output(result, step_count, past_values.dtype, hidden_states, return_dict)

    def embed(self, series: SeriesInput, context_length: int | None = None) -> np.ndarray:
        """Return (batch, hidden size): the last hidden state of each series, averaged over its tokens and channels.

        Weights rise linearly from the first token to the last. `series` and `context_length` are as in `forecast`.
        """
        if not self.capabilities.is_trainable:
            raise ValueError(f"This model ({self.config.model_type}) has no hidden state to embed a series with.")
        values, offsets = flatten_series(series)
        request = ForecastRequest(
            **split_channels(values, offsets),
            groups=np.arange(len(offsets) - 1),
            cutoffs=np.diff(offsets),
            horizon=1,
            context_length=context_length,
        )
        max_length = self.config.context_length
        (windows,) = iter_context_windows(request, min(context_length or max_length, max_length), True)
        budget, indices, embeddings = int(get_batch_budget(self.device) / self._get_activations_per_step()), [], []
        # Contexts in a batch must have equally many tokens, since those of extra padding would enter the average.
        multiple = max_length if self.capabilities.has_fixed_window else getattr(self.config, "patch_length", 1)
        lengths = -(-windows.lengths // multiple) * multiple
        with torch.inference_mode(), evaluation_mode(self):
            for length in np.unique(lengths):
                subset = windows[np.flatnonzero(lengths == length)]
                for batch in subset.iter_batches(np.full(len(subset), length * len(subset.roles)), budget):
                    past = subset[batch].to_padded_tensor().to(self.device, get_widest_float_dtype(self.device))
                    hidden = self(past.mT, return_loss=False, return_dict=True).last_hidden_state
                    # The unweighted mean would be zero after Autoformer's norm, which subtracts it.
                    weights = torch.arange(1.0, hidden.shape[2] + 1, device=hidden.device)
                    embeddings.append((weights / weights.sum() @ hidden.float().mean(1)).cpu())
                    indices.append(subset.forecast_indices[batch])
        return torch.cat(embeddings).numpy()[np.argsort(np.concatenate(indices))]

    @torch.no_grad()
    def initialize_head(self) -> None:
        """Make an untrained model predict the context's mean, with normal quantiles of its standard deviation."""
        head = getattr(self, "head", nn.Identity())
        for parameter in head.parameters():
            parameter.zero_()
        layers = [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
        if layers and self.config.quantile_levels:
            scores = torch.special.ndtri(torch.tensor(self.config.quantile_levels))
            layers[0].bias.view(-1, self.config.outputs_per_step)[:, 1:] = scores

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:  # type: ignore[override]
        """As in transformers, except that missing or unexpected weights raise an error."""
        loaded: Any = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        model, report = loaded
        # transformers itself refuses mismatched shapes, unless `ignore_mismatched_sizes` asks for a new head.
        for kind in ("missing", "unexpected"):
            if keys := sorted(map(str, report[f"{kind}_keys"])):
                raise ValueError(f"The checkpoint {name} has {len(keys)} {kind} weights, such as {keys[0]}.")
        if name is not None and model.config.has_fitted_covariates:
            hub_options = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
            if (unuploaded_file := Path(name, UNUPLOADED_VOCABULARY_FILE)).is_file():
                model.config.load_vocabulary(unuploaded_file)
            # A published model has this file only on request.
            with suppress(OSError):
                if file := cached_file(name, VOCABULARY_FILE, **{k: kwargs[k] for k in hub_options if k in kwargs}):
                    model.config.load_vocabulary(file)
        return (model, report) if output_loading_info else model

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *args: Any, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Save the weights with the code that runs them, so that the directory also opens without this package."""
        if push_to_hub:
            self.save_pretrained(save_directory, *args)
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)
            return
        auto_classes = ("AutoModel", "AutoModelForTimeSeriesPrediction")
        self.config.auto_map = dict.fromkeys(auto_classes, _get_class_reference(type(self)))
        pipeline = {"impl": _get_class_reference(SeriesPipeline), "pt": ["AutoModel"]}
        self.config.custom_pipelines = {PIPELINE_TASK: pipeline}
        try:
            super().save_pretrained(save_directory, *args, **kwargs)
        finally:
            # Left in memory, it would make `pipeline` ask to trust code that is already loaded.
            del self.config.custom_pipelines
        if self.config.has_user_data() or Path(save_directory, VOCABULARY_FILE).exists():
            self._protect_trainer_upload()

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Publish the model with its card, and return the commit. The options are those of `hf_tsfm.publish`."""
        # A checkpoint's copy of this file may run without the package, and so cannot import it.
        if (package := sys.modules.get("hf_tsfm")) is not None:
            publication = package.publish(self, repo_id, **options)
            return publication.commit or publication
        self.config.validate_no_user_data()
        return super().push_to_hub(repo_id, **options)

    def _protect_trainer_upload(self) -> None:
        """Apply the privacy rules if the caller is a `Trainer` that uploads its output directory.

        Its only call to the model before an upload is `save_pretrained`, so it is found on the call stack.
        """
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        scopes = [frame.f_locals for frame in frames if frame.f_globals.get("__name__") == "transformers.trainer"]
        if not scopes or not getattr(trainer := scopes[0].get("self"), "hub_model_id", None):
            return
        if (package := sys.modules.get("hf_tsfm")) is None:
            self.config.validate_no_user_data()
            return
        # The outermost call has the arguments of `Trainer.push_to_hub`.
        uploads = import_module(".hub.trainer_uploads", package.__name__)
        uploads.protect_trainer_upload(trainer, self.config, scopes[-1].get("token"), scopes[-1].get("private"))

    def _init_weights(self, module: nn.Module) -> None:
        if callable(reset_parameters := getattr(module, "reset_parameters", None)):
            reset_parameters()

    def _compute_auxiliary_loss(self, past: Tensor) -> Tensor | None:
        """Return a self-supervised loss on the (batch, channels, time) context, which is added to the loss."""
        return None

    def _prepare_past(self, past_values: Tensor, *covariates: Tensor | None) -> tuple[Tensor, Features | None]:
        """Return the validated context as (batch, channels, time), and its covariates."""
        past = _prepare_values("past_values", past_values)[..., -self.config.context_length :]
        self._validate_channel_count(past.shape[1])
        return past, Features.from_arguments(self.config, past_values, covariates)

    def _prepare_future(self, future_values: Tensor, past: Tensor) -> Tensor:
        future = _prepare_values("future_values", future_values)
        if future.shape[:2] != past.shape[:2]:
            raise ValueError(
                f"future_values must have the same batch size and channels as past_values, {tuple(past.shape[:2])}, "
                f"not {tuple(future.shape[:2])}."
            )
        return future

    @contextmanager
    def _capture_hidden_states(
        self, output_hidden_states: bool | None, output_attentions: bool | None
    ) -> Iterator[list[Tensor] | None]:
        """Yield a list that collects the output of each layer, or None if that is not requested."""
        if output_attentions:
            raise ValueError("output_attentions=True is not supported: fused attention does not return its weights.")
        if not (self.config.output_hidden_states if output_hidden_states is None else output_hidden_states):
            yield None
            return
        hidden_states: list[Tensor] = []

        def record_output(layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
            hidden_states.append(output[0] if isinstance(output, tuple) else output)

        with ExitStack() as hooks:
            for layer in self.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    hooks.enter_context(layer.register_forward_hook(record_output))
            yield hidden_states

    def _build_output(
        self,
        result: ForwardResult,
        step_count: int,
        input_dtype: torch.dtype,
        hidden_states: list[Tensor] | None,
        return_dict: bool | None,
    ) -> Any:
        (point, mean, spread), levels = result.prediction, self.config.quantile_levels
        dtype, quantiles = torch.promote_types(input_dtype, torch.float32), None
        if spread is not None and levels is not None:
            quantiles = (point[:, :step_count, :, None] + fix_quantile_crossing(spread[:, :step_count], levels)).to(
                dtype
            )
        output = TsfmOutput(
            loss=result.loss,
            point=point[:, :step_count].to(dtype),
            mean=mean[:, :step_count].to(dtype),
            quantiles=quantiles,
            last_hidden_state=result.hidden,
            hidden_states=None if hidden_states is None else tuple(hidden_states),
        )
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def validate_observed(past: Tensor) -> None:
    """Raise `SeriesError` if a channel of (batch, channels, time) has no value."""
    if can_read_values(past):
        _raise_for_first_row(past.isnan().all(-1), "has no value")


def _prepare_values(name: str, values: Tensor) -> Tensor:
    """Validate (batch, time, channels), and return it as (batch, channels, time) in the widest float type."""
    if not isinstance(values, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(values).__name__}. `forecast` takes other arrays.")
    if values.ndim != 3 or 0 in values.shape:
        raise ValueError(f"{name} must have the shape (batch, time, channels), not {tuple(values.shape)}.")
    if can_read_values(values):
        _raise_for_first_row(values.isinf().any(1), f"has an infinite value in {name}; use NaN for missing")
    return values.mT.to(get_widest_float_dtype(values.device))


def _raise_for_first_row(is_invalid: Tensor, problem: str) -> None:
    if is_invalid.any():
        raise SeriesError(int(is_invalid.nonzero()[0, 0]), problem)


def _get_class_reference(cls: type) -> str:
    return f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"
