"""Runs in an environment of its own: token ids from `tokenizers`, and logits from transformers.

Reads {name: {"folder", "texts"}} on stdin. The logits follow the first text.
"""

import json
import sys

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM


def reference(folder, texts):
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    ids = [tokenizer.encode(text).ids for text in texts]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return {"ids": ids, "logits": model(torch.tensor(ids[:1])).logits[0, -1].tolist()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    json.dump({name: reference(**case) for name, case in json.load(sys.stdin).items()}, sys.stdout)
