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

strategy: sparse
overlap: true

data: HuggingFaceFW/fineweb-edu
data_config: sample-10BT
tokenizer: openai-community/gpt2
sequence_length: 1024
batch_size_per_step: 1
local_batch_size: 32
# With eight peers a round is 16 local steps each.
target_batch_size: 4096
max_tokens: 1e10

learning_rate: 6e-4
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
schedule: wsd
warmup_tokens: 2e8
min_lr_ratio: 0
