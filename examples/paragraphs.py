"""The options and the data that `hugging_face.py` and `lora.py` share."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer, DataCollatorForLanguageModeling


def parse_options():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a directory")
    parser.add_argument("--text", type=Path, help="UTF-8 text (default: Python's own help pages)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=128, help="the maximum number of tokens in a sample")
    parser.add_argument("--save", default="fine-tuned")
    return parser.parse_args()


def load_paragraphs(options):
    """Return the tokenizer, the training samples, the held-out samples and a collate function."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = options.text.read_text("utf-8-sig") if options.text else "\n\n".join(topics.values())
    rows = tokenizer(text.split("\n\n"), truncation=True, max_length=options.length)["input_ids"]
    samples = [{"input_ids": row} for row in rows if len(row) > 1]
    return tokenizer, samples[8:], samples[:8], DataCollatorForLanguageModeling(tokenizer, mlm=False)


def count_predicted_tokens(batch):
    """Count the tokens that the model's loss averages over. That count is the batch's weight."""
    return (batch["labels"][:, 1:] != -100).sum()
