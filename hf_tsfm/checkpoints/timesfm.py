"""Convert Google's TimesFM 2.5 checkpoints, in the layout of the `timesfm` package or of transformers' port."""

from typing import Any

import torch
from torch import Tensor

from ..models.configuration_timesfm import TsfmTimesFmConfig
from ..models.modeling_timesfm import TsfmTimesFmForPrediction
from .files import CheckpointFiles

# Each pattern covers both layouts. They apply in order.
RENAMES = {
    r"^(stacked_xf|model\.layers)": "layers",
    r"^model\.input_ff_layer": "tokenizer",
    r"^output_projection_point": "point_head",
    r"^output_projection_quantiles": "quantile_head",
    r"\.input_layer\.": ".hidden_layer.",
    r"(pre_attn_ln\.scale|input_layernorm\.weight)": "pre_attention_norm.weight",
    r"(post_attn_ln\.scale|post_attention_layernorm\.weight)": "post_attention_norm.weight",
    r"(pre_ff_ln\.scale|pre_feedforward_layernorm\.weight)": "pre_feed_forward_norm.weight",
    r"(post_ff_ln\.scale|post_feedforward_layernorm\.weight)": "post_feed_forward_norm.weight",
    r"\.(attn|self_attn)\.": ".attention.",
    r"\.out\.": ".o_proj.",
    r"(query_ln\.scale|q_norm\.weight)": "query_gain",
    r"(key_ln\.scale|k_norm\.weight)": "key_gain",
    r"(per_dim_scale\.per_dim_scale|scaling)$": "query_scale",
    r"(mlp\.)?(ff0|fc1)": "up_proj",
    r"(mlp\.)?(ff1|fc2)": "down_proj",
}
SHARED_SETTINGS = (
    "context_length",
    "patch_length",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)


def is_google_checkpoint(settings: dict[str, Any]) -> bool:
    # The `timesfm` package's checkpoint claims the type of version 2.0, which has no long quantile head.
    return settings.get("model_type") == "timesfm2_5" or (
        settings.get("model_type") == "timesfm" and "quantile_horizon_length" in settings
    )


def load_google_checkpoint(files: CheckpointFiles, settings: dict[str, Any]) -> TsfmTimesFmForPrediction:
    """Return our model, with parameters that are views of the memory-mapped file."""
    config = TsfmTimesFmConfig(
        **{name: settings[name] for name in SHARED_SETTINGS},
        prediction_length=settings["horizon_length"],
        quantile_levels=settings["quantiles"],
        quantile_horizon=settings.get("quantile_horizon_length") or settings["output_quantile_len"],
        missing="interpolate",
    )
    weights: dict[str, Tensor] = {}
    for name, tensor in files.read_weights(RENAMES).items():
        if "qkv_proj" in name:
            weights |= {name.replace("qkv", part): rows for part, rows in zip("qkv", tensor.chunk(3), strict=True)}
        else:
            weights[name] = tensor
    with torch.device("meta"):
        model = TsfmTimesFmForPrediction(config)
    model.network.load_state_dict(weights, assign=True)
    return model
