"""Build the card metadata of a finished run. It is uploaded, so it contains no path and no name from user data."""

from transformers import TrainerState

from ..hub.card_metadata import CardMetadata, Scores, get_hub_origin
from ..models import TsfmPreTrainedModel
from .hardware import get_device_name
from .history import SCORE_KEY, STATE_FILE, get_training_seconds
from .pretrain.recipe import Recipe
from .run_directory import RunDirectory

CARD_RECIPE_FIELDS = (
    *("batch_size", "optimizer", "learning_rate", "schedule", "warmup_steps"),
    *("weight_decay", "max_grad_norm", "bf16", "seed"),
)


def build_pretraining_metadata(
    model: TsfmPreTrainedModel, recipe: Recipe, directory: RunDirectory, process_count: int
) -> CardMetadata:
    config, provenance = model.config, model.config.provenance or {}
    state = TrainerState.load_from_json(str(directory.path / STATE_FILE))
    best_entry = next(
        entry for entry in state.log_history if SCORE_KEY in entry and entry["step"] == provenance["steps"]
    )
    if provenance.get("held_out"):
        origin = "of subsets that were held out of training"
    else:
        origin = (
            "from the last tenth of each series" if provenance.get("held_out_tails") else "of unseen synthetic series"
        )
    scores = Scores(
        title="Validation",
        split="validation",
        protocol=(
            f"Windows {origin}, with a context of {config.context_length:,} and a horizon of "
            f"{config.prediction_length:,}. Errors are divided by each window's standard deviation, and sources are "
            "combined by geometric mean. These windows selected the checkpoint, so the scores are optimistic."
        ),
        rows={
            "This model": {metric: best_entry[f"eval_{metric}"] for metric in ("relative_mae", "relative_crps")},
            "Seasonal naive": {"relative_mae": 1.0},
        },
    )
    settings = {
        "steps": f"{state.global_step:,}; the checkpoint is that of step {provenance['steps']:,}",
        **{name: str(getattr(recipe, name)) for name in CARD_RECIPE_FIELDS},
        "hardware": get_device_name()
        if process_count == 1
        else f"{process_count} processes, each with {get_device_name()}",
        "time": f"{get_training_seconds(state, recipe.batch_size) / 60:.1f} minutes in training steps",
    }
    return CardMetadata(settings=settings, scores=[scores])


def build_fit_metadata(model: TsfmPreTrainedModel) -> CardMetadata:
    """Return the metadata for the result of `fit`, or of `compare`, whose best model may be zero-shot."""
    if not (fits := (model.config.provenance or {}).get("fits")):
        return CardMetadata(base_model=get_hub_origin(model))
    fit = fits[-1]
    validation = fit["validation"]
    protocol = (
        f"{validation['windows']:,} windows of {fit['horizon']:,} steps, from the latest rows of the training "
        "table. Errors are divided by those of seasonal naive on each series' earlier rows. These windows "
        "selected the checkpoint, so the scores are optimistic."
    )
    title, row_name = "Validation on private data", "This model"
    if fit["refit_steps"]:
        # The card's YAML shows only the title, which must not attribute the scores to the refitted weights.
        title, row_name = f"{title}, before the refit", "Before the refit"
        protocol += " The model was then refitted on them too, and was not scored again."
    if not fit["steps"]:
        protocol += " Training did not improve on the initial model, so that was kept."
    if fit["covariates"]:
        protocol += f" The forecasts used {fit['covariates']} covariate(s)."
    names = {"after": row_name, "before": "Before the fit", "seasonal_naive": "Seasonal naive"}
    rows = {
        name: {"mase": validation[key]["mase"], "scaled_crps": validation[key]["crps"]}
        for key, name in names.items()
        if key != "before" or fit["method"] != "scratch"
    }
    return CardMetadata(
        settings={name: str(fit[name]) for name in ("method", "horizon", "steps", "refit_steps")},
        scores=[Scores(title=title, split="validation", protocol=protocol, rows=rows)],
    )
