"""Train LoRA adapters with peft. Only their gradients are exchanged.

everstep run script=examples/lora.py replicas=2 -- --steps 100 --save adapters
"""

import torch
from paragraphs import count_predicted_tokens, load_paragraphs, parse_options
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from everstep.trainer import Job, bind_device

options, device = parse_options(), bind_device()
_, samples, _, collate = load_paragraphs(options)
torch.manual_seed(0)  # for the adapters' initial weights
adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), adapters).to(device).train()
trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trainable, lr=1e-3)

job = Job(model, optimizer, samples, global_batch_size=8, micro_batch_size=2, collate_fn=collate)
for step in job.steps(total=options.steps):
    for batch in step.batches():
        step.backward(model(**batch.to(device)).loss, weight=count_predicted_tokens(batch))
    optimizer.step()

if job.is_leader:
    model.save_pretrained(options.save)
