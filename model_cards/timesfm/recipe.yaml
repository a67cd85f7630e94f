# About ten minutes on one CPU core.
model:
  architecture: timesfm
  context_length: 512
  prediction_length: 96
  hidden_size: 128
  intermediate_size: 128
  num_hidden_layers: 4
  num_attention_heads: 4
  dropout: 0.0

held_out: [m4_hourly, nn5_daily, vehicle_trips]

max_steps: 2400
batch_size: 64
optimizer: muon
learning_rate: 2.0e-3

eval_steps: 600
save_steps: 600
logging_steps: 250
