# A small GPT-2 that reads bytes. It shares a run with bert.yaml and xlm.yaml, and asks only other causal models.
version: 1
run_id: text-experts
width: 128
sequence_length: 16
batch_size_per_step: 64
max_steps: 2000
learning_rate: 2e-3
warmup_steps: 50
task: causal_lm
model:
  model_type: gpt2
  n_embd: 128
  n_layer: 2
  n_head: 4
