"""Embeddings as a NumPy array, and their similarities."""

import sys

import torch
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(
    "sentence-transformers/all-MiniLM-L6-v2", model_kwargs={"dtype": sys.argv[1]}
)
sentences = ["The weather is lovely today.", "It is so sunny outside!", "He drove to the stadium."]
embeddings = model.encode(sentences)
similarities = model.similarity(embeddings, embeddings)
print(similarities)
torch.save(similarities, sys.argv[2])
