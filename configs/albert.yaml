# An ALBERT that reads bytes, small enough for a laptop's CPU. albert-large.yaml is the real thing.
version: 1
run_id: albert
task: albert

model:
  model_type: albert
  embedding_size: 64
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 4
  max_position_embeddings: 64

sequence_length: 64
batch_size_per_step: 16
target_batch_size: 64
max_steps: 1000

optimizer: lamb
learning_rate: 0.02
adam_beta2: 0.95
clamp_value: 10000
debias: true
max_grad_norm: 1.0
schedule: linear
warmup_steps: 50
