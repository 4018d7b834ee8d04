# Teaches a small chat model to prefer chosen answers to rejected ones. Needs the chat extra. See docs/chat.md.
# Pass --data with your pairs, and --model for a model that you have tuned and exported.
version: 1
run_id: dpo

task: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
target_batch_size: 16
num_train_epochs: 1
# A model this small takes more than the default.
learning_rate: 1e-4
warmup_steps: 4
