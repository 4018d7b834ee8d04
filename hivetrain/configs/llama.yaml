# A Llama of 124M parameters, from scratch, on 2.5 billion tokens of FineWeb-Edu. The coordinator tokenises those first.
version: 1
run_id: llama

model:
  model_type: llama
  hidden_size: 768
  intermediate_size: 2048
  num_hidden_layers: 12
  num_attention_heads: 12
tie_embeddings: true
initialization: gpt_neox

data: HuggingFaceFW/fineweb-edu
data_config: sample-10BT
tokenizer: openai-community/gpt2
sequence_length: 1024
batch_size_per_step: 8
target_batch_size: 512
max_tokens: 2.5e9

learning_rate: 1e-3
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0
schedule: wsd
warmup_tokens: 1e8
min_lr_ratio: 0
