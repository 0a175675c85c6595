"""A few steps of an unconditional diffusers pipeline."""

import sys

import torch
from diffusers import DDIMPipeline

pipeline = DDIMPipeline.from_pretrained(
    "google/ddpm-cifar10-32", torch_dtype=getattr(torch, sys.argv[1])
)
images = pipeline(generator=torch.manual_seed(0), num_inference_steps=3, output_type="np").images
torch.save(torch.from_numpy(images), sys.argv[2])
