"""A BERT whose weights torchao has quantized to int8."""

import sys

import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModel, AutoTokenizer

name = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModel.from_pretrained(name, dtype=getattr(torch, sys.argv[1]))
quantize_(model, Int8WeightOnlyConfig())

with torch.no_grad():
    states = model(**tokenizer("A short sentence.", return_tensors="pt")).last_hidden_state
torch.save(states, sys.argv[2])
