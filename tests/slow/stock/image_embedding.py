"""Features from timm, normalised by hand after a gain, as for a contrastive loss."""

import sys

import timm
import torch
from PIL import Image

dtype = getattr(torch, sys.argv[1])
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval().to(dtype)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
image = transform(Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50).convert("RGB"))

with torch.inference_mode():
    features = 100 * model(image[None].to(dtype))
    embedding = features / (features * features).sum(-1, keepdim=True).sqrt()
torch.save(embedding, sys.argv[2])
