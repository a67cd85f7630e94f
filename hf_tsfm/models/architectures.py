"""The registry of trainable architectures. Importing a model class here registers it."""
# ruff: noqa: F401

from .modeling_autoformer import TsfmAutoformerForPrediction
from .modeling_cats import TsfmCATSForPrediction
from .modeling_chronos2 import TsfmChronos2ForPrediction
from .modeling_dlinear import TsfmDLinearForPrediction
from .modeling_fedformer import TsfmFEDformerForPrediction
from .modeling_nhits import TsfmNHiTSForPrediction
from .modeling_patchtst import TsfmPatchTSTForPrediction
from .modeling_tft import TsfmTFTForPrediction
from .modeling_timesfm import TsfmTimesFmForPrediction
from .modeling_timesfmx import TsfmTimesFmXForPrediction

ARCHITECTURES = {
    model_class.config_class.model_type.removeprefix("tsfm_"): model_class
    for name, model_class in globals().copy().items()
    if name.endswith("ForPrediction")
}
