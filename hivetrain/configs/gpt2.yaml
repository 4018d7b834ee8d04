# GPT-2's smallest size, from scratch. Pass --data with your corpus.
version: 1
run_id: gpt2

model_config_path: openai-community/gpt2
tokenizer: openai-community/gpt2
sequence_length: 1024
batch_size_per_step: 8
target_batch_size: 512
max_steps: 5000

learning_rate: 6e-4
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
warmup_steps: 200
