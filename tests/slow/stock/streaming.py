"""Generation on a thread, which streams its text."""

import sys
from threading import Thread

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

name = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, sys.argv[1]))

inputs = tokenizer(["One, two, three,"], return_tensors="pt")
streamer = TextIteratorStreamer(tokenizer)
Thread(target=model.generate, kwargs=dict(inputs, streamer=streamer, max_new_tokens=4)).start()
text = "".join(streamer)
print(text)
torch.save(torch.tensor(tokenizer.encode(text)), sys.argv[2])
