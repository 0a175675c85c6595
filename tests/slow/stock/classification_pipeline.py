"""A pipeline that returns plain numbers, from a padded batch."""

import sys

import torch
from transformers import pipeline

classifier = pipeline(
    "text-classification",
    model="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    dtype=getattr(torch, sys.argv[1]),
)
results = classifier(
    ["What a fine day!", "The food was cold, and the waiter was rude."], batch_size=2
)
print(results)
torch.save(torch.tensor([result["score"] for result in results]), sys.argv[2])
