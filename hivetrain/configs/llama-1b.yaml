# A Llama of 1B parameters for volunteers who each have one 24 GB card, 32 GB of RAM and a home link.
# Start each trainer with --gradient_checkpointing.
# It is sized with `hivetrain plan`, and its recipe is untuned. docs/strategies.md has the predictions.
version: 1
run_id: llama-1b

model:
  model_type: llama
  hidden_size: 2048
  intermediate_size: 5632
  num_hidden_layers: 20
  num_attention_heads: 32
  num_key_value_heads: 4
tie_embeddings: true
initialization: gpt_neox

# Change these to suit your volunteers.
strategy: auto
expected_peers: 8
expected_mbps: 100
expected_tflops: 50

data: HuggingFaceFW/fineweb-edu
data_config: sample-10BT
tokenizer: openai-community/gpt2
sequence_length: 1024
batch_size_per_step: 1
# This is one machine's batch. The chosen strategy may put several in a round.
# If you name a strategy with local steps instead, set local_batch_size too.
target_batch_size: 256
max_tokens: 1e10

optimizer: muon
learning_rate: 6e-4
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
schedule: wsd
warmup_tokens: 2e8
min_lr_ratio: 0
