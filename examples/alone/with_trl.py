"""Teaches a small Llama to count, with TRL's SFTTrainer. docs/library.md says how to run it."""

import datasets
import torch
import transformers
import trl

tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.AutoModelForCausalLM.from_config(
    transformers.AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes)
)
records = [{"text": f"{digit}{digit + 1}"} for digit in range(9)] * 8

trainer = trl.SFTTrainer(
    model=model,
    args=trl.SFTConfig("runs/digits", max_steps=80, learning_rate=2e-2, bf16=False),
    train_dataset=datasets.Dataset.from_list(records),
    processing_class=tokenizer,
)
trainer.train()

four, five = tokenizer.encode("45", add_special_tokens=False)
chances = model(torch.tensor([[four]], device=model.device)).logits[0, -1].softmax(0)
print(f"The chance that 5 follows 4: {chances[five]:.6f}")
