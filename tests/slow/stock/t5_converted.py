"""flan-t5-small, converted with .to(), which also narrows the layers that its loader keeps wide."""

import sys

import torch
from transformers import AutoTokenizer, T5EncoderModel

name = "google/flan-t5-small"
tokenizer = AutoTokenizer.from_pretrained(name)
model = T5EncoderModel.from_pretrained(name).to(getattr(torch, sys.argv[1]))

inputs = tokenizer(
    "Summarize: studies have shown that owning a dog is good for you.", return_tensors="pt"
)
with torch.no_grad():
    states = model(**inputs).last_hidden_state
torch.save(states, sys.argv[2])
