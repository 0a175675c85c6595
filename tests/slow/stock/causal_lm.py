"""Greedy generation with a Llama-family model."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, sys.argv[1]))

inputs = tokenizer("The capital of France is", return_tensors="pt")
outputs = model.generate(
    **inputs, max_new_tokens=6, do_sample=False, return_dict_in_generate=True, output_logits=True
)
print(tokenizer.decode(outputs.sequences[0]))
torch.save(outputs.logits[0], sys.argv[2])
