"""Repairs pretrained eager models, and scores their patches in a process without halfwatch.

    python eager_repairs.py <folder>

Prints a table of docs/limits.md, and fails if a model is short of its figures.
"""

import subprocess
import sys
import time
from pathlib import Path

import diffusers
import torch
import transformers

from sentences import OTHERS, SAMPLES

FLAN = "google/flan-t5-small"


def flan():
    return transformers.T5ForConditionalGeneration.from_pretrained(FLAN).eval()


def prompts(texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN)
    return [dict(tokenizer(text, return_tensors="pt")) for text in texts]


def generate(model, prompt):
    return model.generate(**prompt, max_new_tokens=30, do_sample=False)


def flan_inputs(model):
    return [{**one, "decoder_input_ids": generate(model, one)} for one in prompts(SAMPLES)]


def flan_score(convert):
    wide, fixed = flan(), convert(flan())
    same = sum(torch.equal(generate(wide, one), generate(fixed, one)) for one in prompts(OTHERS))
    return f"{same} of {len(OTHERS)} texts equal", same >= len(OTHERS) - 1


def vae():
    """As in SDXL's, the stream of the decoder's later blocks is far out of range."""
    model = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").eval()
    for weight in model.decoder.up_blocks[1].upsamplers[0].parameters():
        weight.data *= 2000
    return model


def images(seeds, size=32):
    for seed in seeds:
        coarse = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(seed)) * 2 - 1
        yield torch.nn.functional.interpolate(coarse, size, mode="bilinear")


def vae_score(convert):
    wide, fixed, errors = vae(), convert(vae()), []
    for image in images(range(2, 6), size=48):
        truth = wide.decode(wide.encode(image).latent_dist.mode()).sample
        got = fixed.decode(fixed.encode(image.half()).latent_dist.mode()).sample
        errors.append(torch.dist(got.float(), truth) / truth.norm())
    error = torch.stack(errors).max().item()
    return "NaN" if error != error else f"{error:.2%} off", error < 0.01


MODELS = {
    "flan-t5-small": (flan, flan_inputs, flan_score, 0.8),
    "sd-vae-ft-mse": (vae, lambda _: [(image,) for image in images(range(2))], vae_score, 0.8),
}


def score(name, folder):
    sys.modules["halfwatch"] = None
    names = {}
    exec(Path(folder, f"{name}.py").read_text(), names)
    text, good = MODELS[name][2](names["patch"])
    print(text, end="")
    sys.exit(not good)


def main(folder):
    import halfwatch

    Path(folder).mkdir(parents=True, exist_ok=True)
    print("| Model | After `.half()` | Patched | Weights in fp16 | Time to find |")
    for name, (load, inputs, score_of, least) in MODELS.items():
        model = load()
        calls, start = inputs(model), time.perf_counter()
        _, plan = halfwatch.repair(model, calls)
        seconds = time.perf_counter() - start
        Path(folder, f"{name}.py").write_text(plan.to_python())
        done = subprocess.run(
            [sys.executable, __file__, folder, name], stdout=subprocess.PIPE, text=True
        )
        plain, _ = score_of(torch.nn.Module.half)
        print(f"| {name} | {plain} | {done.stdout} | {plan.narrow_weights:.0%} | {seconds:.0f} s |")
        assert done.returncode == 0 and plan.narrow_weights >= least, plan


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if len(sys.argv) == 3:
        score(sys.argv[2], sys.argv[1])
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
