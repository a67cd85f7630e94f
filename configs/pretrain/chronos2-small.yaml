# A small Chronos-2 on groups of series, for one GPU. It needs no corpus; --data_root adds one.
model:
  architecture: chronos2
  context_length: 1024
  prediction_length: 64
  hidden_size: 256
  intermediate_size: 1024
  num_hidden_layers: 6
  num_attention_heads: 4
  dropout: 0.0

synthetic_share: 0.7
gap_share: 0.15
negation_share: 0.1
generators: {readings: 30, load: 16, growth: 13, sales: 13, prices: 5, telemetry: 9, spectral: 10, waveform: 4}

max_steps: 50000
batch_size: 256
optimizer: muon
learning_rate: 2.0e-3
schedule: linear
warmup_steps: 200
bf16: true
workers: 4

eval_steps: 5000
save_steps: 5000
logging_steps: 500
