# Fine-tunes all of DistilGPT2. Pass --data with your text.
version: 1
run_id: distilgpt2

model: distilbert/distilgpt2
sequence_length: 128
batch_size_per_step: 4
target_batch_size: 16
max_steps: 200

learning_rate: 1e-4
max_grad_norm: 1.0
schedule: linear
warmup_steps: 4
