"""The training and scoring settings of one experiment."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from ..data.corpus.settings import Settings
from ..training.settings import TrainingSettings

Fraction = Annotated[float, Field(gt=0, lt=1)]


class ExperimentSettings(Settings):
    """Described in docs/reproducing.md."""

    context_length: PositiveInt
    model: dict[str, Any] = Field(default_factory=dict)
    checkpoint: str | None = None
    epochs: PositiveInt = 10
    epoch_steps: PositiveInt | None = None
    patience: PositiveInt | None = None
    batch_size: PositiveInt = 32
    gradient_accumulation_steps: PositiveInt = 1
    learning_rate: PositiveFloat = 1e-4
    rate_shares: list[PositiveFloat] = Field([1.0], min_length=1)
    rate_decay: PositiveFloat = 1.0
    one_cycle_peak: Fraction | None = None
    beta1: Fraction = 0.9
    save_epochs: PositiveInt = 1
    stride: PositiveInt = 1
    drop_last: bool = False

    def get_identity(self) -> dict[str, Any]:
        """Return the settings that determine a result. Defaults are omitted, so a new field changes no digest."""
        scoring = {"checkpoint", "context_length", "stride", *(["drop_last", "batch_size"] if self.drop_last else [])}
        fields = scoring if self.checkpoint else None
        return self.model_dump(include=fields, exclude={"save_epochs"}, exclude_defaults=True)

    def get_lr_multiplier(self, epoch: int) -> float:
        """Return the factor on `learning_rate` in a zero-based epoch."""
        index = min(epoch, len(self.rate_shares) - 1)
        return self.rate_shares[index] * self.rate_decay ** (epoch - index)

    def create_scheduler(self, optimizer: Optimizer, epoch_steps: int) -> LRScheduler:
        if self.one_cycle_peak is None:
            return LambdaLR(optimizer, lambda step: self.get_lr_multiplier(step // epoch_steps))
        return OneCycleLR(optimizer, self.learning_rate, self.epochs * epoch_steps, pct_start=self.one_cycle_peak)

    def build_training_settings(self, seed: int, epoch_steps: int) -> TrainingSettings:
        """Plain Adam, as in all of the papers: no weight decay and no clipping."""
        return TrainingSettings(
            seed=seed,
            max_steps=self.epochs * epoch_steps,
            batch_size=self.batch_size,
            gradient_accumulation_steps=self.gradient_accumulation_steps,
            learning_rate=self.learning_rate,
            weight_decay=0,
            max_grad_norm=0,
            patience=self.patience,
            eval_steps=epoch_steps,
            logging_steps=epoch_steps,
            save_steps=self.save_epochs * epoch_steps,
        )
