# A small BERT that reads bytes. It shares a run with gpt2.yaml and xlm.yaml.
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
  model_type: bert
  hidden_size: 96
  intermediate_size: 384
  num_hidden_layers: 2
  num_attention_heads: 4
  hidden_dropout_prob: 0
  attention_probs_dropout_prob: 0
  # With the usual initial weights, or with long samples, it is slow to get past guessing the commonest byte.
  initializer_range: 0.1
