# ALBERT-large, from scratch, with the recipe of its paper and of hivemind's example.
version: 1
run_id: albert-large
task: albert

model:
  model_type: albert
  embedding_size: 128
  hidden_size: 1024
  intermediate_size: 4096
  num_hidden_layers: 24
  num_attention_heads: 16

data: wikimedia/wikipedia
data_config: 20231101.en
tokenizer: albert/albert-large-v2
sequence_length: 512
batch_size_per_step: 4
target_batch_size: 4096
max_steps: 125000

optimizer: lamb
learning_rate: 0.00176
adam_epsilon: 1e-6
weight_decay: 0.01
clamp_value: 10000
debias: true
max_grad_norm: 1.0
schedule: linear
warmup_steps: 5000
min_lr_ratio: 0
