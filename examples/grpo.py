"""Reinforcement learning in the style of GRPO: a tiny policy learns to count on from its prompt.

everstep run script=examples/grpo.py replicas=3 -- --steps 200

The answers are sampled inside each micro-batch. The job seeds that from the step and micro-batch index,
so a replica that reruns one draws the same answers.
"""

import argparse
import copy

import torch

from everstep.trainer import Job, bind_device
from everstep.trainer.llama import Llama

DIGITS, ANSWER_LENGTH, GROUP_SIZE, KL_PENALTY = 10, 3, 8, 0.02

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
options, device = parser.parse_args(), bind_device()

torch.manual_seed(0)
policy = Llama(DIGITS, dim=32, layers=1, heads=2, kv_heads=2, ffn_dim=64).to(device)
reference = copy.deepcopy(policy).requires_grad_(False)  # it never changes, so it need not be in `state`
optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)


@torch.no_grad()
def generate(tokens):
    for _ in range(ANSWER_LENGTH):
        tokens = torch.cat([tokens, policy(tokens)[:, -1].softmax(-1).multinomial(1)], dim=1)
    return tokens


def log_probabilities(model, tokens):
    return model(tokens[:, :-1]).log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)


job = Job(policy, optimizer, torch.arange(DIGITS)[:, None], global_batch_size=12, micro_batch_size=2)
for step in job.steps(total=options.steps):
    for prompts in step.batches():
        tokens = generate(prompts.to(device).repeat_interleave(GROUP_SIZE, dim=0))
        rewards = (tokens.diff() % DIGITS == 1).float().mean(dim=1).view(-1, GROUP_SIZE)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        chosen = log_probabilities(policy, tokens)
        drift = log_probabilities(reference, tokens) - chosen
        step.backward((KL_PENALTY * (drift.exp() - drift - 1) - advantages.view(-1, 1) * chosen).mean())
        step.record("reward", rewards.mean())
    optimizer.step()
    if job.is_leader and step.number % 20 == 0:
        print(f"step {step.number}: reward {step.metrics['reward']:.2f}")
