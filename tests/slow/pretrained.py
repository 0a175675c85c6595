"""Seven pretrained models, each with a padded batch and a function that gives its real outputs."""

import dataclasses
from collections.abc import Callable

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SENTENCES = [
    "translate English to German: The committee will meet again on Thursday to discuss the budget.",
    "Answer the question: what is the capital of France?",
    "Thank you.",
]
ANSWERS = ["Der Ausschuss trifft sich am Donnerstag erneut.", "Paris", "You are welcome."]


@dataclasses.dataclass
class Loaded:
    model: torch.nn.Module
    run: Callable[[], torch.Tensor]


def t5(name, protected=True):
    def load(dtype, attention):
        family = transformers.T5ForConditionalGeneration
        model = family.from_pretrained(name, dtype=dtype, attn_implementation=attention)
        if not protected:  # loading keeps each feed-forward output projection in fp32
            model.to(dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
        answers = tokenizer(ANSWERS, padding=True, return_tensors="pt")
        ids, keep = model._shift_right(answers.input_ids), answers.attention_mask.bool()
        return Loaded(model, lambda: model(**batch, decoder_input_ids=ids).logits[keep])

    return load


def gpt2(dtype, attention):
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation=attention
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    forced = tokenizer(" The next one is").input_ids  # so that every dtype takes the same path
    start = batch.input_ids.shape[1]

    def run():
        steps = model.generate(
            **batch,
            max_new_tokens=len(forced),
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
            prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) - start]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(steps.logits)

    return Loaded(model, run)


def bert(dtype, attention):
    name = "google-bert/bert-base-uncased"
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype, attn_implementation=attention)
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        SENTENCES, padding=True, return_tensors="pt"
    )
    return Loaded(model, lambda: model(**batch).last_hidden_state[batch.attention_mask.bool()])


def resnet(dtype, attention):
    if attention != "eager":
        return None
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", dtype=dtype
    )
    # Smooth colour fields with fine noise; the second is letterboxed.
    seeded = torch.Generator().manual_seed(0)
    images = torch.nn.functional.interpolate(
        torch.randn(2, 3, 9, 9, generator=seeded), 224, mode="bicubic"
    )
    images += 0.1 * torch.randn(images.shape, generator=seeded)
    images[1, :, 160:] = 0
    images = images.to(dtype)
    return Loaded(model, lambda: model(images).logits)


def whisper(dtype, attention):
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        name, dtype=dtype, attn_implementation=attention
    )
    processor = transformers.AutoProcessor.from_pretrained(name)
    # A vowel-like tone of three seconds, which the processor pads to thirty.
    time = torch.arange(48000) / 16000
    wave = sum(torch.sin(2 * torch.pi * k * (120 + 10 * time) * time) / k for k in range(1, 20))
    wave = 0.1 * wave * torch.sin(2 * torch.pi * 2 * time).clamp(min=0)
    features = processor(wave.numpy(), sampling_rate=16000, return_tensors="pt").input_features.to(
        dtype
    )
    ids = processor.tokenizer(" Hello there.", return_tensors="pt").input_ids
    return Loaded(model, lambda: model(features, decoder_input_ids=ids).logits)


T5S = ["google-t5/t5-small", "google/flan-t5-small", "google/flan-t5-base"]
MODELS = {
    **{name.split("/")[1]: t5(name) for name in T5S},
    **{name.split("/")[1] + ", unprotected": t5(name, protected=False) for name in T5S},
    "gpt2 (generate)": gpt2,
    "bert-base-uncased": bert,
    "resnet-50": resnet,
    "whisper-tiny": whisper,
}
