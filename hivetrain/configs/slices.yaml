# The tiny Llama, with a random 1% of its weights averaged in each short window.
# It trains on Python's own manual; pass --data FILE for another text. docs/strategies.md explains the settings.
version: 1
run_id: slices

model:
  model_type: llama
  vocab_size: 256
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 4

strategy: slices
slice_fraction: 0.01

sequence_length: 64
batch_size_per_step: 8
# A round ends after about one local step for each of four peers, or after a second.
target_batch_size: 32
window_seconds: 1
max_steps: 1800
warmup_steps: 60

optimizer: adamw
learning_rate: 2e-3
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
