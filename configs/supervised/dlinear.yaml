# DLinear: Zeng et al., "Are Transformers Effective for Time Series Forecasting?", AAAI 2023.
sets: [ETTh1, ETTh2, ETTm1, ETTm2, weather, illness]
published: published.csv

models:
  DLinear:
    model: {architecture: dlinear, scaling: none, loss_units: input}

settings:
  context_length: 336
  epochs: 10
  patience: 3
  batch_size: 32
  rate_shares: [1, 1]
  rate_decay: 0.5
  drop_last: true

exceptions:
  - {sets: [ETTh1], learning_rate: 5.0e-3}
  - {sets: [ETTh2], learning_rate: 5.0e-2}
  - {sets: [ETTm1], learning_rate: 1.0e-4, batch_size: 8}
  - {sets: [ETTm2], learning_rate: 1.0e-3}
  - {sets: [ETTm2], horizons: [336, 720], learning_rate: 1.0e-2}
  - {sets: [weather], learning_rate: 1.0e-4, batch_size: 16}
  - {sets: [illness], learning_rate: 1.0e-2, context_length: 104, seeds: [2021, 2022, 2023]}
