# About ten minutes on one CPU core.
model:
  architecture: patchtst
  context_length: 512
  prediction_length: 96
  patch_length: 32
  patch_stride: 32
  hidden_size: 96
  intermediate_size: 192
  num_hidden_layers: 3
  num_attention_heads: 4
  dropout: 0.0
  quantile_levels: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]

held_out: [m4_hourly, nn5_daily, vehicle_trips]

max_steps: 7600
batch_size: 64
optimizer: muon
learning_rate: 2.0e-3

eval_steps: 1900
save_steps: 1900
logging_steps: 250
