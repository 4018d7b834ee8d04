# Tunes a 7B chat model on 12 GB cards, with its base in 4 bits. Needs the chat and 4bit extras. See docs/chat.md.
# Pass --data with your file. It is sized by `hivetrain plan`, and has not been run.
version: 1
run_id: qlora

task: sft
model: Qwen/Qwen2.5-7B-Instruct
lora_rank: 8
base_precision: 4bit
batch_size_per_step: 1
target_batch_size: 32
num_train_epochs: 1
warmup_steps: 4
eval_samples: 32
