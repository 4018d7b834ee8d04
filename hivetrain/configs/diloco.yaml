# The tiny Llama, with Muon, local steps, and updates of 1.75 bits a value that stream behind the compute.
# It trains on Python's own manual; pass --data FILE for another text. docs/strategies.md explains the settings.
version: 1
run_id: diloco

model:
  model_type: llama
  vocab_size: 256
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 4

strategy: diloco
compression: ternary
fragments: 4

sequence_length: 64
batch_size_per_step: 8
# With four peers a round is 5 local steps each, so a fragment's turn comes every 20.
target_batch_size: 160
max_steps: 360
warmup_steps: 12

optimizer: muon
learning_rate: 6e-3
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
