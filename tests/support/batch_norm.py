"""A classifier whose inputs are far from zero, so that it only guesses unless it has batch norm's statistics."""

import torch
from torch import nn

import hivetrain

CLASSES = 5
NAME = "tests.support.batch_norm:Blobs"


def build_net(seed=0):
    torch.manual_seed(seed)
    hidden = nn.Linear(CLASSES, 16), nn.BatchNorm1d(16), nn.ReLU()
    return nn.Sequential(nn.BatchNorm1d(CLASSES), *hidden, nn.Linear(16, CLASSES))


def blobs(seeds):
    labels = torch.tensor([seed % CLASSES for seed in seeds])
    noise = torch.stack([torch.randn(CLASSES, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
    return 20 + noise + 5 * nn.functional.one_hot(labels, CLASSES), labels


def loss_on(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


HELD_OUT = blobs(range(500))


@torch.no_grad()
def scores(model):
    logits, labels = model.eval()(HELD_OUT[0]), HELD_OUT[1]
    loss, accuracy = nn.functional.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()
    return {"loss": loss.item(), "accuracy": accuracy.item()}


class Blobs(hivetrain.Task):
    def build_model(self):
        return build_net()

    def batch(self, seeds):
        return blobs(seeds)

    def loss(self, model, batch):
        return loss_on(model, batch)

    def evaluate(self, model):
        return scores(model)
