# CATS: Kim et al., "Are Self-Attentions Effective for Time Series Forecasting?", NeurIPS 2024, at both of its
# lookbacks. The authors give no settings for Illness.
sets: [ETTh1, ETTh2, ETTm1, ETTm2, weather]
published: published.csv

models:
  CATS/96:
    context_length: 96
    model: {num_attention_heads: 32}
  CATS/512:
    context_length: 512
    model: {num_attention_heads: 16}

settings:
  model:
    architecture: cats
    scaling: revin
    loss_units: input
    patch_length: 24
    num_hidden_layers: 3
    hidden_size: 256
    intermediate_size: 512
    dropout: 0.2
    query_mask_start: 0.1
    query_mask_end: 0.2
  epochs: 30
  patience: 10
  batch_size: 128
  learning_rate: 1.0e-3
  # As in PatchTST's code, a one-cycle schedule that is never stepped sets the first rate and beta1.
  rate_shares: [0.04, 0.04, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125, 0.0625, 0.0625, 0.03125]
  beta1: 0.95
  drop_last: true

exceptions:
  - {horizons: [192], model: {query_mask_end: 0.3}}
  - {horizons: [336], model: {query_mask_end: 0.5}}
  - {horizons: [720], model: {query_mask_end: 0.7}}
  - {sets: [ETTh1, ETTh2], epochs: 10, batch_size: 256}
  - {sets: [ETTh2, ETTm2], model: {shared_queries: true}}
  - {models: [CATS/96], sets: [ETTh1, ETTh2], model: {patch_length: 48}}
  - {models: [CATS/96], sets: [ETTh2], rate_shares: [0.04, 1], rate_decay: 0.5}
  - {models: [CATS/96], sets: [weather], batch_size: 64}
  - {models: [CATS/512], sets: [ETTh1], batch_size: 128, model: {intermediate_size: 256}}
  - {models: [CATS/512], sets: [ETTm1, weather], model: {hidden_size: 128, intermediate_size: 256}}
  - {models: [CATS/512], sets: [weather], horizons: [720], epochs: 10}
