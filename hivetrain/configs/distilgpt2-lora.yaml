# Trains a LoRA adapter on DistilGPT2. Each peer takes the base from the Hub, and only the adapter travels.
# Needs the lora extra. Pass --data with your text.
version: 1
run_id: distilgpt2-lora

model: distilbert/distilgpt2
lora_rank: 8
sequence_length: 128
batch_size_per_step: 4
target_batch_size: 16
max_steps: 200

learning_rate: 2e-3
max_grad_norm: 1.0
schedule: linear
warmup_steps: 4
