"""A very small model in training, for tests of checkpoints."""

import contextlib
import resource

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from hivetrain.checkpoints.header import Progress

TOKENS = torch.tensor([[0, 1, 2, 1, 0, 2]])


class Training:
    def __init__(self, seed=0, width=16, tied=False):
        torch.manual_seed(seed)
        sizes = {"hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=256, tie_word_embeddings=tied, **sizes))
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, [])))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=1, gamma=0.9)

    def train(self):
        self.model(TOKENS, labels=TOKENS).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def save(self, store, step, loss=1.0, commit_hash=None, **history):
        progress = Progress(
            **history,
            run_id="test",
            step=step,
            commit_hash=commit_hash or f"{step:064x}",
            loss=loss,
            contributors={"QmSmall": step, "QmLarge": 3 * step},
        )
        state = {"step": step, "optimizer": self.optimizer.state_dict(), "scheduler": self.scheduler.state_dict()}
        return store.save(self.model, self.tokenizer, state, progress)

    def train_and_save(self, store, step, **progress):
        self.train()
        return self.save(store, step, **progress)


@contextlib.contextmanager
def full_disk(largest_file):
    """Make the kernel refuse this process's writes past a size, as it does when a disk fills."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
