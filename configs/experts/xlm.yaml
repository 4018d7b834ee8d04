# A small XLM that reads bytes. It shares a run with gpt2.yaml and bert.yaml.
version: 1
run_id: text-experts
width: 128
sequence_length: 64
batch_size_per_step: 16
max_steps: 2000
learning_rate: 2e-3
warmup_steps: 50
task: masked_lm
model:
  model_type: xlm
  emb_dim: 128
  n_layers: 2
  n_heads: 4
  use_lang_emb: false
