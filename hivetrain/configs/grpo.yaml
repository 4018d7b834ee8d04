# Rewards a small chat model for ending on the right number. Needs the chat extra. See docs/chat.md.
# Pass --data with records that have a prompt and an answer.
version: 1
run_id: grpo

task: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
rewards: [number]
# These are prompts, each with eight completions.
target_batch_size: 8
max_steps: 200
# A model this small takes more than the default.
learning_rate: 1e-4
warmup_steps: 4
eval_samples: 64
