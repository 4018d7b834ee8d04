# The model of tiny.yaml with LAMB, which suits the large batches that many volunteers make.
version: 1
run_id: tiny-lamb

model:
  model_type: llama
  vocab_size: 256
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 4

sequence_length: 64
batch_size_per_step: 16
target_batch_size: 256
max_steps: 250

optimizer: lamb
learning_rate: 4e-2
adam_epsilon: 1e-6
clamp_value: 10000
debias: true
warmup_steps: 20
max_grad_norm: 1.0
