"""Tiny models of many families, each with a tokenizer that arranges its special tokens as that family's does."""

from pydoc_data.topics import topics

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

PROSE = "\n".join(topics[name] for name in sorted(topics))[:40_000]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
GROUPED = SIZES | {"num_key_value_heads": 2}
MIXTURE = GROUPED | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
BERTS = {"cls_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "[PAD]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
LLAMAS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
ROBERTAS = LLAMAS | {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
GPTS = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
BERT_TEMPLATE = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"

# By model type: its sizes, how its tokenizer splits text, its special tokens, and what it puts around a text.
CAUSAL = {
    "llama": (SIZES, "prepended", LLAMAS, ("<s> $A",)),
    "mistral": (GROUPED, "metaspace", LLAMAS, ("<s> $A",)),
    "gemma3_text": (
        GROUPED | {"head_dim": 8},
        "metaspace",
        {"bos_token": "<bos>", "eos_token": "<eos>"},
        ("<bos> $A",),
    ),
    "gpt2": ({"n_embd": 16, "n_layer": 1, "n_head": 2}, "bytes", GPTS, ()),
    "gpt_neox": (SIZES, "bytes", GPTS, ()),
    "qwen3": (GROUPED | {"head_dim": 8}, "bytes", {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}, ()),
    "opt": (
        SIZES | {"ffn_dim": 32},
        "bytes",
        {"bos_token": "</s>", "eos_token": "</s>", "pad_token": "<pad>"},
        ("</s> $A",),
    ),
    "olmo2": (GROUPED, "bytes", GPTS, ("$A <|endoftext|>",)),
    "granite": (GROUPED, "bytes", LLAMAS | {"cls_token": "<lang>"}, ("<s> <lang> $A </s> <lang>",)),
    "mixtral": (MIXTURE | {"num_local_experts": 4}, "metaspace", LLAMAS, ("<s> $A",)),
    "qwen3_moe": (MIXTURE | {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 8}, "bytes", GPTS, ()),
}
MASKED = {
    "bert": (SIZES, "wordpiece", BERTS, BERT_TEMPLATE),
    "roberta": (SIZES, "bytes", ROBERTAS, ("<s> $A </s>", "<s> $A </s> </s> $B </s>")),
    "albert": (SIZES | {"embedding_size": 8}, "metaspace", BERTS | {"eos_token": "[SEP]"}, BERT_TEMPLATE),
}
CHAT_TEMPLATES = {"default": "{% for m in messages %}{{ m.content }}{% endfor %}", "tool_use": "{{ tools }}"}


def make_tokenizer(kind, special, template):
    names = list(dict.fromkeys(special.values()))
    options = {"vocab_size": 400, "special_tokens": names, "show_progress": False}
    backend, trainer = Tokenizer(models.BPE(unk_token=special.get("unk_token"))), trainers.BpeTrainer(**options)
    if kind == "wordpiece":
        backend, trainer = Tokenizer(models.WordPiece(unk_token="[UNK]")), trainers.WordPieceTrainer(**options)
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    elif kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator([PROSE], trainer)
    if kind == "prepended":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    if template:
        ids = [(name, backend.token_to_id(name)) for name in names]
        pair = template[1] if len(template) > 1 else "$A $B:1"
        backend.post_processor = processors.TemplateProcessing(single=template[0], pair=pair, special_tokens=ids)
    extras = {"model_max_length": 77, "padding_side": "left", "chat_template": CHAT_TEMPLATES}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special, **extras)


def save_family(name, folder):
    """Returns the class that opens it."""
    sizes, *arrangement = (CAUSAL | MASKED)[name]
    (tokenizer := make_tokenizer(*arrangement)).save_pretrained(folder)
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = transformers.AutoConfig.for_model(name, vocab_size=len(tokenizer), initializer_range=0.3, **sizes, **ids)
    opener = transformers.AutoModelForCausalLM if name in CAUSAL else transformers.AutoModelForMaskedLM
    model = opener.from_config(config)
    if name in CAUSAL:
        model.generation_config.update(eos_token_id=[tokenizer.eos_token_id, 9], do_sample=True, temperature=0.6)
    model.save_pretrained(folder)
    return opener
