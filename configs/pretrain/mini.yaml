# TimesFM-X with 15M parameters, for one GPU. It needs no corpus; --data_root adds one.
model:
  architecture: timesfmx
  context_length: 2048
  hidden_size: 384
  intermediate_size: 768
  num_hidden_layers: 8
  num_attention_heads: 6
  variate_attention_interval: 2

synthetic_share: 0.7
resample_share: 0.3
gap_share: 0.15
negation_share: 0.1
generators: {readings: 30, load: 16, growth: 13, sales: 13, prices: 5, telemetry: 9, spectral: 10, waveform: 4}
shapes:
  - {context_length: 2048}
  - {context_length: 1024, variates: 4}
  - {context_length: 512}
  - {context_length: 192, variates: 8}
  - {context_length: 1024, variates: 8}
  - {context_length: 128}

max_steps: 100000
batch_size: 480
optimizer: muon
learning_rate: 2.0e-3
schedule: linear
warmup_steps: 200
bf16: true
compile: true
workers: 4

validation_windows: 4096
eval_steps: 5000
save_steps: 5000
logging_steps: 500
