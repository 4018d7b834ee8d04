"""Teaches a small Llama to count, with transformers.Trainer. docs/library.md says how to run it."""

import torch
import transformers

import hivetrain

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.AutoModelForCausalLM.from_config(
    transformers.AutoConfig.for_model("llama", vocab_size=32, **sizes)
)
rows = [torch.arange(start, start + 8) for start in range(24)]

trainer = hivetrain.CollaborativeTrainer(
    model=model,
    args=transformers.TrainingArguments("runs/counting", max_steps=60, learning_rate=2e-2, logging_steps=20),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    collaboration=hivetrain.read_settings(run_id="counting", target_batch_size=32),
)
trainer.train()

chances = model(torch.tensor([[3, 4]], device=model.device)).logits[0, -1].softmax(0)
print(f"The chance that 5 follows 3 and 4: {chances[5]:.6f}")
