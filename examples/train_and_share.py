"""Pretrain a model, fine-tune it, compare it with baselines, and list the files that publishing would upload.

Usage: python examples/train_and_share.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from transformers import AutoModel

import hf_tsfm

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "study")

# A few seconds on synthetic series. A real run adds data_root, a larger model and far more steps.
sizes = {"context_length": 128, "prediction_length": 32, "patch_length": 16, "hidden_size": 32}
architecture = {"architecture": "timesfm", "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
hf_tsfm.pretrain(
    {"model": architecture | sizes, "max_steps": 150, "learning_rate": 0.005}, output_dir=output_directory / "base"
)

# Synthetic daily visits to six clinics.
generator = np.random.default_rng(0)
days = pd.date_range("2025-01-01", periods=500, name="date")
weekday_factors = np.array([1.3, 1.1, 1.0, 1.0, 1.2, 0.5, 0.3])[days.day_of_week]
visits = pd.DataFrame({f"clinic {size}": generator.poisson(30 * size * weekday_factors) for size in range(1, 7)}, days)

# Every fit sees only the rows before the first cutoff.
models = [str(output_directory / "base"), f"{output_directory / 'base'}+full", "dlinear", "nano"]
leaderboard = hf_tsfm.compare(visits, horizon=14, models=models, time_limit=20, output_dir=output_directory / "best")
print(leaderboard.scores, leaderboard.verdict, sep="\n")

model = AutoModel.from_pretrained(output_directory / "best")
print(model.forecast([visits["clinic 1"].to_numpy()], horizon=7).point.round())

# Without dry_run, and after `hf auth login`, this uploads them in one commit. The repository is private if
# the best model was fitted on the table.
print(hf_tsfm.publish(output_directory / "best", "my-account/clinic-visits", dry_run=True))
