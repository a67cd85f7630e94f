# TimesFM base (203M parameters), with the settings of FareedKhan-dev/timesfm-from-scratch.
# For GPUs. Give it a corpus: --data_root Salesforce/lotsa_data
model:
  architecture: timesfm
  preset: base
  context_length: 512
  prediction_length: 128
  dropout: 0.1

synthetic_share: 0.2

max_steps: 120000
batch_size: 256
learning_rate: 2.5e-4
warmup_steps: 3000
weight_decay: 0.05
bf16: true
workers: 2

validation_windows: 8192
eval_steps: 5000
patience: 8
save_steps: 1000
logging_steps: 100
