# An ALBERT that reads bytes, small enough for a laptop's CPU. albert-large.yaml is the real thing.
version: 1
run_id: albert
task: albert

model:
  model_type: albert
  embedding_size: 64
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  hidden_act: gelu
  # With the usual 0.02, or with long samples, so small a model is slow to find a byte's neighbours.
  initializer_range: 0.05

sequence_length: 16
batch_size_per_step: 32
target_batch_size: 64
max_steps: 3000

optimizer: lamb
learning_rate: 0.008
weight_decay: 0.1
adam_beta2: 0.95
clamp_value: 10000
debias: true
max_grad_norm: 1.0
schedule: linear
warmup_steps: 100
