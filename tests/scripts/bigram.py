"""A model and a corpus that `_target_` settings substitute for those of the built-in trainer."""

import torch


def create_model(vocab_size):
    return torch.nn.Embedding(vocab_size, vocab_size)


class CountingCorpus:
    def __init__(self, length):
        self.vocab_size = length
        self.train = [torch.arange(length)]
        self.held_out = []
