"""Times a step that does little but draw 1,024 shuffled samples. Arguments: a system and a size."""

import sys
import time
from itertools import islice, pairwise
from statistics import median

import torch
from torch.utils.data import DataLoader

from everstep.trainer import Job

BATCH, MICRO_BATCH, STEPS = 1024, 256, 200


class Numbers(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return int(sys.argv[2])

    def __getitem__(self, index: int) -> torch.Tensor:
        return rows[index % len(rows)]


torch.set_num_threads(1)
rows, model, ends = torch.randn(1000, 8), torch.nn.Linear(8, 1), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if sys.argv[1] == "everstep":
    job = Job(model, optimizer, Numbers(), global_batch_size=BATCH, micro_batch_size=MICRO_BATCH)
    for step in job.steps(total=STEPS):
        for batch in step.batches():
            step.backward(model(batch).square().mean())
        optimizer.step()
        ends.append(time.perf_counter())
else:
    batches = iter(DataLoader(Numbers(), MICRO_BATCH, shuffle=True))
    for _ in range(STEPS):
        optimizer.zero_grad()
        for batch in islice(batches, BATCH // MICRO_BATCH):
            model(batch).square().mean().backward()
        optimizer.step()
        ends.append(time.perf_counter())
print(median(after - before for before, after in pairwise(ends)))
