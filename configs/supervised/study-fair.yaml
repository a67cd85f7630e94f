# The six-dataset study on equal terms, at widths that a CPU can train. Every network gets the same lookback, scaling,
# loss, schedule and 9,600 training windows, in the same order, and none sees the calendar.
sets: [air, stock, wind, household, qps, sales]
horizons: [96]
ranks: true

models:
  DLinear:
    model: {architecture: dlinear}
  N-HiTS:
    model: {architecture: nhits, hidden_size: 128, point_loss: mse}
  CATS:
    model:
      <<: &small {hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, dropout: 0.1}
      architecture: cats
      num_attention_heads: 4
      patch_length: 24
  PatchTST:
    model: {architecture: patchtst, <<: *small, num_attention_heads: 4}
  TimesFM:
    model: {architecture: timesfm, <<: *small, num_attention_heads: 4, quantile_levels: null, flip_invariance: false}
  Autoformer:
    model: {architecture: autoformer, <<: *small, label_length: 48}
  FEDformer:
    model: {architecture: fedformer, <<: *small, label_length: 48, num_attention_heads: 4}
  TFT:
    model: {architecture: tft, hidden_size: 16, dropout: 0.1, quantile_levels: null}
  TimesFM-2.5: {checkpoint: google/timesfm-2.5-200m-pytorch}
  Naive: {checkpoint: naive}

settings:
  context_length: 336
  model: {scaling: revin, loss_units: input}
  epochs: 6
  epoch_steps: 100
  batch_size: 16
  learning_rate: 3.0e-3
  one_cycle_peak: 0.2
  # A prime, so that the windows start at every hour of the day. On all of them, TimesFM 2.5 would take hours.
  stride: 29
