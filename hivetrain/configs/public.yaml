# The tiny Llama, for a run that strangers may join: every defence is on, and the coordinator checks their work.
# For your own model, copy the first block. docs/security.md explains it, and what it leaves open.
version: 1
run_id: public

# Under `admission: invite`, nobody can come back from a ban under a new identity.
admission: open
standbys: none
validators: coordinator
reducers: trusted
clipping: centered
clip_factor: 4
max_peer_weight: 2
min_contributors: 5

model:
  model_type: llama
  vocab_size: 256
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 4

sequence_length: 64
batch_size_per_step: 8
target_batch_size: 64
max_steps: 250

optimizer: adamw
learning_rate: 2e-3
adam_beta2: 0.95
warmup_steps: 20
max_grad_norm: 1.0
