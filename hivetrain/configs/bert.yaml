# BERT-base's size, from scratch, masking 15% of the tokens. Pass --data with your corpus.
version: 1
run_id: bert
task: masked_lm

model_config_path: google-bert/bert-base-uncased
tokenizer: google-bert/bert-base-uncased
sequence_length: 128
batch_size_per_step: 32
target_batch_size: 4096
max_steps: 25000

learning_rate: 1e-3
adam_beta2: 0.98
adam_epsilon: 1e-6
max_grad_norm: 1.0
schedule: linear
warmup_steps: 1500
min_lr_ratio: 0
