# CATS at the paper's long-lookback size, with one set of queries for all series, trained to forecast deciles.
# For GPUs. Give it a corpus: --data_root Salesforce/lotsa_data
model:
  architecture: cats
  shared_queries: true
  context_length: 512
  prediction_length: 96
  patch_length: 24
  patch_stride: 24
  hidden_size: 256
  intermediate_size: 512
  num_hidden_layers: 3
  num_attention_heads: 16
  dropout: 0.2
  quantile_levels: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]

max_steps: 50000
batch_size: 256
learning_rate: 5.0e-4
warmup_steps: 2000
bf16: true
workers: 2

validation_windows: 8192
eval_steps: 2500
patience: 8
save_steps: 1000
logging_steps: 100
