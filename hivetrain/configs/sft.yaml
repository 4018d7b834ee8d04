# Tunes a small chat model on your chats, as a LoRA adapter. Needs the chat extra. See docs/chat.md.
# Pass --data with your file, and --model for a larger model.
version: 1
run_id: sft

task: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
target_batch_size: 16
num_train_epochs: 1
warmup_steps: 4
