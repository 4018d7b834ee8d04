# An XLM of six layers, from scratch, masking 15% of the tokens. Pass --data with a corpus in any languages.
version: 1
run_id: xlm
task: masked_lm

model:
  model_type: xlm
  emb_dim: 512
  n_layers: 6
  n_heads: 8
  use_lang_emb: false

tokenizer: google-bert/bert-base-multilingual-cased
sequence_length: 256
batch_size_per_step: 16
target_batch_size: 1024
max_steps: 50000

learning_rate: 3e-4
adam_beta2: 0.98
max_grad_norm: 1.0
warmup_steps: 2000
