# A Llama of 492,160 parameters that reads bytes, small enough for a laptop's CPU.
# It trains on Python's own manual; pass --data FILE for another text. docs/settings.md lists every key.
version: 1
run_id: tiny

model:
  model_type: llama
  vocab_size: 256
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 4

sequence_length: 64
batch_size_per_step: 16
target_batch_size: 64
max_steps: 250

optimizer: adamw
learning_rate: 2e-3
adam_beta2: 0.95
warmup_steps: 20
max_grad_norm: 1.0
