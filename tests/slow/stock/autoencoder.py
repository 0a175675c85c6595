"""An image through Stable Diffusion's VAE and back."""

import sys

import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

dtype = getattr(torch, sys.argv[1])
vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse", torch_dtype=dtype)
image = Image.effect_mandelbrot((32, 32), (-2, -1.5, 1, 1.5), 50).convert("RGB")

with torch.no_grad():
    latents = vae.encode(VaeImageProcessor().preprocess(image).to(dtype)).latent_dist.mode()
    decoded = vae.decode(latents).sample
torch.save(decoded, sys.argv[2])
