"""Convert Amazon's Chronos-2 checkpoints."""

from typing import Any

import torch

from ..models.configuration_chronos2 import TsfmChronos2Config
from ..models.modeling_chronos2 import TsfmChronos2ForPrediction
from .files import CheckpointFiles

RENAMES = {
    r"^encoder\.block": "layers",
    r"^encoder\.final_layer_norm": "final_norm",
    r"^input_patch_embedding": "patch_embedding",
    r"^output_patch_embedding": "head",
    r"layer\.0\.layer_norm": "time_norm",
    r"layer\.1\.layer_norm": "group_norm",
    r"layer\.2\.layer_norm": "feed_forward_norm",
    r"layer\.0\.self_attention\.(.)": r"time_attention.\1_proj",
    r"layer\.1\.self_attention\.(.)": r"group_attention.\1_proj",
    r"layer\.2\.mlp\.wi": "up_proj",
    r"layer\.2\.mlp\.wo": "down_proj",
}


def is_chronos2_checkpoint(settings: dict[str, Any]) -> bool:
    return settings.get("architectures") == ["Chronos2Model"]


def load_chronos2_checkpoint(files: CheckpointFiles, settings: dict[str, Any]) -> TsfmChronos2ForPrediction:
    """Return our model, with parameters that are views of the memory-mapped file."""
    forecasting = settings["chronos_config"]
    patch_sizes = [forecasting[name] for name in ("input_patch_size", "input_patch_stride", "output_patch_size")]
    if len(set(patch_sizes)) > 1 or settings["dense_act_fn"] != "relu":
        raise ValueError(
            f"{files.name} has patch sizes and stride {patch_sizes} and dense_act_fn={settings['dense_act_fn']!r}. "
            "hf_tsfm opens Chronos-2 with equal sizes and stride, and relu."
        )
    config = TsfmChronos2Config(
        context_length=forecasting["context_length"],
        prediction_length=forecasting.get("max_output_patches", 1) * patch_sizes[0],
        patch_length=patch_sizes[0],
        quantile_levels=forecasting["quantiles"],
        time_encoding_scale=forecasting.get("time_encoding_scale"),
        use_arcsinh=forecasting.get("use_arcsinh", False),
        hidden_size=settings["d_model"],
        intermediate_size=settings["d_ff"],
        num_hidden_layers=settings["num_layers"],
        num_attention_heads=settings["num_heads"],
        head_dim=settings["d_kv"],
        dropout=settings["dropout_rate"],
        rope_theta=settings["rope_theta"],
        norm_epsilon=settings["layer_norm_epsilon"],
    )
    weights = files.read_weights(RENAMES)
    # Row 0 of the token embedding is a padding token that the network never reads.
    weights["separator"] = weights.pop("shared.weight")[-1]
    with torch.device("meta"):
        model = TsfmChronos2ForPrediction(config)
    model.load_state_dict(weights, assign=True)
    return model
