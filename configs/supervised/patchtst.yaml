# PatchTST: Nie et al., "A Time Series is Worth 64 Words", ICLR 2023. The two extensions are from
# github.com/mmichellezhou/patchtst. They are trained as PatchTST/42 is, so that only the network differs.
sets: [ETTh1, ETTh2, ETTm1, ETTm2, weather, illness]
published: published.csv

models:
  PatchTST/42: {}
  PatchTST/64: {context_length: 512}
  cross-channel:
    model: {cross_channel: true}
  # It repeats the last value as PatchTST does, which gives each scale one more token than its authors'.
  multi-scale:
    model: {patch_lengths: [8, 16, 32]}

settings:
  context_length: 336
  model:
    architecture: patchtst
    scaling: revin
    loss_units: input
    patch_length: 16
    patch_stride: 8
    num_hidden_layers: 3
    hidden_size: 16
    intermediate_size: 128
    num_attention_heads: 4
    dropout: 0.3
  epochs: 100
  batch_size: 128
  learning_rate: 1.0e-4
  # The authors build a one-cycle schedule even where they never step it. That leaves the first epoch with a 25th of
  # the rate, and Adam with this beta1.
  rate_shares: [0.04, 1, 1, 1]
  rate_decay: 0.9
  beta1: 0.95
  drop_last: true

exceptions:
  - sets: [ETTm1, ETTm2, weather]
    model: {hidden_size: 128, intermediate_size: 256, num_attention_heads: 16, dropout: 0.2}
    patience: 20
  - {sets: [ETTm1, ETTm2], one_cycle_peak: 0.4}
  - sets: [illness]
    seeds: [2021, 2022, 2023]
    context_length: 104
    model: {patch_length: 24, patch_stride: 2}
    batch_size: 16
    learning_rate: 2.5e-3
    rate_decay: 1
    save_epochs: 20
  - {sets: [illness], models: [multi-scale], model: {patch_stride: 8}}
  # The lookback that gives 64 patches; the paper does not state it.
  - {sets: [illness], models: [PatchTST/64], context_length: 148}
