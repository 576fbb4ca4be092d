"""everstep against one plain PyTorch process that trains on the same batches."""

import pytest
import torch
from harness import kills, mark_soak
from scripts import train


def train_plain_pytorch(features, samples_per_loss, steps=14):
    torch.manual_seed(0)
    model, samples = train.Net(features), train.Samples(features)
    optimizer, scheduler = train.make_optimizer(model)
    losses = []
    for step in range(steps):
        start = step * train.GLOBAL_BATCH
        batch = [samples[(start + offset) % train.SAMPLES] for offset in range(train.GLOBAL_BATCH)]
        parts = zip(
            *(tensor.split(samples_per_loss) for tensor in torch.utils.data.default_collate(batch)),
            strict=True,
        )
        terms = [
            (
                (model(x, indices) - y).square().mean(),
                train.get_weight(indices) if "weights" in features else 1,
            )
            for x, y, indices in parts
        ]
        loss = sum(term * weight for term, weight in terms) / sum(weight for _, weight in terms)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(
            model.parameters(), float("inf") if "no clip" in features else 1.0
        )
        optimizer.step()
        scheduler.step()
        losses.append((loss.item(), norm.item()))
    return model.state_dict(), losses


@pytest.mark.parametrize(
    ("ranks", "parallel", "features"),
    [
        mark_soak(1, None, []),
        (1, None, ["weights", "unused"]),
        (2, None, ["weights", "unused"]),
        mark_soak(2, "fsdp", ["weights"]),
        (2, "tensor", ["weights", "no clip"]),
    ],
)
def test_a_run_with_a_kill_matches_plain_pytorch_within_rounding(everstep, ranks, parallel, features):
    faults = [(1, 4, "backward")]
    run = everstep.train(
        f"ranks_per_replica={ranks}",
        kills(*faults),
        features=features,
        parallel=parallel,
        shuffle=False,
        min_replicas_after={6: 3},
    )
    weights, losses = train_plain_pytorch(
        features, train.MICRO_BATCH if "weights" in features else train.GLOBAL_BATCH
    )
    final = run.succeeded().final_state()
    run.assert_fired(faults)
    torch.testing.assert_close({name: final[name] for name in weights}, weights, rtol=1e-4, atol=1e-5)
    for event, (loss, norm) in zip(run.events("step"), losses, strict=True):
        assert event["loss"] == pytest.approx(loss, rel=1e-4)
        if parallel != "tensor":  # AdamW hides a gradient's scale, and its norm does not
            assert event["metrics"]["norm"] == pytest.approx(norm, rel=1e-4)
