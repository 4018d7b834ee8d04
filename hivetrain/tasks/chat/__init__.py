"""The tasks that tune a chat model: sft, dpo and grpo."""
