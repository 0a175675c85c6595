"""A timm classifier, fed by a DataLoader with a worker."""

import sys

import timm
import torch
from PIL import Image

dtype = getattr(torch, sys.argv[1])
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(dtype)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = [transform(Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50).convert("RGB"))]

for batch in torch.utils.data.DataLoader(images, num_workers=1):
    logits = model(batch.to(dtype))
    print(logits.softmax(dim=1).topk(5))
torch.save(logits, sys.argv[2])
