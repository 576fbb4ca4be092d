"""Pre-train on shards of tokens that are too large for memory, with a block-wise shuffle.

everstep run script=examples/token_shards.py replicas=3 -- shards/*.npy --vocab-size 50257

Each epoch takes the blocks in a new order, and shuffles the samples of a few blocks at a time. So reads are
long and sequential. A batch is a function of its step and index, and there is no cursor to save.
"""

import argparse
from functools import lru_cache

import numpy as np
import torch

from everstep.trainer import Job, bind_device
from everstep.trainer.llama import Llama

LENGTH, BLOCK_SAMPLES, MIXED_BLOCKS = 65, 256, 4
GLOBAL_BATCH, MICRO_BATCH = 24, 4

parser = argparse.ArgumentParser()
parser.add_argument("shards", nargs="+", help=".npy files of tokens")
parser.add_argument("--vocab-size", type=int, required=True)
parser.add_argument("--steps", type=int, default=200)
options, device = parser.parse_args(), bind_device()

block_tokens, pool_samples = LENGTH * BLOCK_SAMPLES, BLOCK_SAMPLES * MIXED_BLOCKS
blocks = [
    (shard, start)
    for shard in sorted(options.shards)
    for start in range(0, len(np.load(shard, mmap_mode="r")) - block_tokens + 1, block_tokens)
]
if len(blocks) < MIXED_BLOCKS:
    parser.error(f"the shards must hold {MIXED_BLOCKS} blocks of {block_tokens} tokens")


@lru_cache(maxsize=1)
def get_block_order(epoch):
    return np.random.default_rng([0, epoch]).permutation(len(blocks))


@lru_cache(maxsize=2)
def load_pool(pool_index):
    epoch, index_in_epoch = divmod(pool_index, len(blocks) // MIXED_BLOCKS)
    block_indices = get_block_order(epoch)[index_in_epoch * MIXED_BLOCKS :][:MIXED_BLOCKS]
    pool_blocks = [blocks[index] for index in block_indices]
    arrays = [np.load(shard, mmap_mode="r")[start : start + block_tokens] for shard, start in pool_blocks]
    tokens = np.concatenate(arrays)
    return np.random.default_rng([1, pool_index]).permutation(tokens.reshape(-1, LENGTH).astype(np.int64))


def load_micro_batch(step, index, data_rank):
    rank_count = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    first = (step - 1) * GLOBAL_BATCH + (index * rank_count + data_rank) * MICRO_BATCH
    locations = (divmod(position, pool_samples) for position in range(first, first + MICRO_BATCH))
    return torch.from_numpy(np.stack([load_pool(pool_index)[row] for pool_index, row in locations]))


torch.manual_seed(0)
model = Llama(options.vocab_size, dim=64, layers=2, heads=4, kv_heads=2, ffn_dim=192).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
job = Job(
    model,
    optimizer,
    load_micro_batch,
    global_batch_size=GLOBAL_BATCH,
    micro_batch_size=MICRO_BATCH,
    num_workers=1,
)
for step in job.steps(total=options.steps):
    for tokens in step.batches():
        tokens = tokens.to(device, non_blocking=True)
        logits = model(tokens[:, :-1])
        step.backward(torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()))
    optimizer.step()
