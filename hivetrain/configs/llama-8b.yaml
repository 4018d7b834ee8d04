# A Llama of 8B parameters for peers that each have a node of eight 80 GB cards and a link of 1 Gbit/s.
# Start each node with torchrun, --parallelism fsdp and --gradient_checkpointing.
# It is sized with `hivetrain plan --cards 8`, and its recipe is untuned. docs/strategies.md has the predictions.
version: 1
run_id: llama-8b

model:
  model_type: llama
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 35
  num_attention_heads: 32
  num_key_value_heads: 8
initialization: gpt_neox

strategy: diloco
compression: int4
fragments: 4

data: HuggingFaceFW/fineweb-edu
data_config: sample-100BT
tokenizer: openai-community/gpt2
sequence_length: 2048
batch_size_per_step: 1
local_batch_size: 64
# With eight peers a round is 8 local steps each, so a fragment's turn comes every 32.
target_batch_size: 4096
max_tokens: 1e11

optimizer: muon
learning_rate: 3e-4
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
schedule: wsd
warmup_tokens: 1e9
min_lr_ratio: 0
