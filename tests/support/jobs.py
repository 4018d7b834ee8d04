"""Small jobs that load in milliseconds."""

from pathlib import Path

from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from hivetrain.config.job import JobSettings
from hivetrain.tasks import LoadedTask, load_task, prepare_job

SMALL_LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SMALL_GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2}
SMALL_BERT = SMALL_LLAMA | {"model_type": "bert"}
SMALL_ALBERT = SMALL_LLAMA | {"model_type": "albert", "embedding_size": 16}
SMALL_XLM = {"model_type": "xlm", "emb_dim": 16, "n_layers": 1, "n_heads": 2}
TEXT = "Bees dance to tell the hive where the flowers are, and the caf\xe9 sells their honey.\n" * 40


def save_small_gpt2(folder: Path) -> Path:
    """In bf16, with its own tokenizer."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT], vocab_size=300, special_tokens=["<end>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(trained.to_str()), eos_token="<end>").save_pretrained(
        folder
    )
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = GPT2Config(vocab_size=300, bos_token_id=0, eos_token_id=0, initializer_range=0.2, **sizes)
    GPT2LMHeadModel(config).bfloat16().save_pretrained(folder)
    return folder


def small_settings(**changes) -> JobSettings:
    return JobSettings.parse({"model": SMALL_LLAMA, "sequence_length": 16, **changes})


def small_task(folder: Path, **changes) -> LoadedTask:
    return load_task(*prepare_job(small_settings(**changes), folder), changes.get("task"))
