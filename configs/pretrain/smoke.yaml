# A small TimesFM in about a minute on a CPU. With --data_root it also learns from a corpus.
model:
  architecture: timesfm
  context_length: 512
  prediction_length: 96
  hidden_size: 128
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  dropout: 0.0

max_steps: 700
batch_size: 32
optimizer: muon
learning_rate: 8.0e-3
schedule: linear

eval_steps: 175
save_steps: 175
