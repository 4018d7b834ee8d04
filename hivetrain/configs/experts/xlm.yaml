# A small XLM that reads bytes. It shares a run with gpt2.yaml and bert.yaml.
version: 1
run_id: text-experts
width: 128
sequence_length: 16
batch_size_per_step: 64
max_steps: 2000
learning_rate: 2e-3
warmup_steps: 50
task: masked_lm
model:
  model_type: xlm
  emb_dim: 64
  n_layers: 2
  n_heads: 4
  use_lang_emb: false
  dropout: 0
  attention_dropout: 0
  # With the usual initial weights, or with long samples, it is slow to get past guessing the commonest byte.
  init_std: 0.1
