# The six-dataset study (Gacek and Wołek, "Time-series Forecasting: Are (Cross-)Attentions Necessary?") at its own
# sizes, lookbacks and schedules. These differ among the models; study-fair.yaml makes them alike. Unlike in the
# study, N-HiTS's data are standardised on the training rows, and no model sees the calendar.
sets: [air, stock, wind, household, qps, sales]
published: published.csv
ranks: true

models:
  DLinear:
    model: {architecture: dlinear, scaling: none}
    learning_rate: 1.0e-2
    batch_size: 16
  CATS:
    model: {architecture: cats, scaling: revin, patch_length: 24, query_mask_end: 0.2}
    epochs: 30
    patience: 10
    batch_size: 64
    learning_rate: 1.0e-3
    rate_shares: [0.04, 0.04, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125, 0.0625, 0.0625, 0.03125]
    rate_decay: 1
    beta1: 0.95
    drop_last: true
  # The study ran Time-Series-Library's variant. This is the paper's network at that one's sizes.
  PatchTST:
    context_length: 96
    model:
      architecture: patchtst
      scaling: revin
      hidden_size: 512
      intermediate_size: 2048
      num_hidden_layers: 2
      num_attention_heads: 8
      dropout: 0.1
      residual_scores: false
  # One of the pairs of rates that its authors search. A batch of 32 windows is about their 256 single series.
  N-HiTS:
    context_length: 480
    model: {architecture: nhits, scaling: none, pooling_sizes: [8, 4, 1], downsampling: [24, 12, 1], point_loss: mae}
    epochs: 3
    epoch_steps: 333
    learning_rate: 1.0e-3
    rate_shares: [1]
  FEDformer:
    model: {architecture: fedformer, scaling: none, label_length: 48}
  Autoformer:
    model: {architecture: autoformer, scaling: none, label_length: 48}
  Naive: {checkpoint: naive}

settings:
  context_length: 336
  model: {loss_units: input}
  epochs: 10
  patience: 3
  batch_size: 32
  learning_rate: 1.0e-4
  rate_shares: [1, 1]
  rate_decay: 0.5

exceptions:
  - {models: [CATS], horizons: [192], model: {query_mask_end: 0.3}}
  - {models: [CATS], horizons: [336], model: {query_mask_end: 0.5}}
  - {models: [CATS], horizons: [720], model: {query_mask_end: 0.7}}
  - {models: [CATS], sets: [wind], horizons: [192, 336, 720], batch_size: 128}
  - {models: [N-HiTS], horizons: [192], context_length: 960}
  - {models: [N-HiTS], horizons: [336], context_length: 1680}
  - {models: [N-HiTS], horizons: [720], context_length: 3600}
