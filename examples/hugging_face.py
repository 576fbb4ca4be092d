"""Fine-tune an unmodified Hugging Face causal model.

everstep run script=examples/hugging_face.py replicas=2 -- --steps 100 --save fine-tuned
"""

import torch
from paragraphs import count_predicted_tokens, load_paragraphs, parse_options
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

from everstep.trainer import Job, bind_device

options, device = parse_options(), bind_device()
tokenizer, samples, held_out, collate = load_paragraphs(options)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
scheduler = get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps)


@torch.no_grad()
def evaluate():
    model.eval()  # job.once restores the training mode
    return model(**collate(held_out).to(device)).loss.item()


job = Job(
    model,
    optimizer,
    samples,
    global_batch_size=8,
    micro_batch_size=2,
    collate_fn=collate,
    state={"scheduler": scheduler},
)
for step in job.steps(total=options.steps):
    for batch in step.batches():
        step.backward(model(**batch.to(device)).loss, weight=count_predicted_tokens(batch))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if step.number % 20 == 0 or step.number in (1, options.steps):
        step.record("held_out_loss", job.once(evaluate))

if job.is_leader:
    model.save_pretrained(options.save)
    tokenizer.save_pretrained(options.save)
