# The tiny Llama, for weak uploads: Muon, local steps, and 3% of each update at about 9 bits a value.
# It trains on Python's own manual; pass --data FILE for another text. docs/strategies.md explains the settings.
version: 1
run_id: sparse

model:
  model_type: llama
  vocab_size: 256
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 4

strategy: sparse

sequence_length: 64
batch_size_per_step: 8
# With four peers a round is 10 local steps each.
target_batch_size: 320
max_steps: 180
warmup_steps: 6

optimizer: muon
learning_rate: 7e-3
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
