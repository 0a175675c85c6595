"""Models in fp16 for the tests of compiled code: shrunken, or with `real` pretrained."""

import dataclasses

import torch
import transformers
from torch.export import Dim

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclasses.dataclass
class Case:
    module: torch.nn.Module
    calls: list[tuple]  # the first is the example
    dynamic_shapes: tuple | None
    faults: list[str]  # modules whose weights are scaled until they overflow


def load(family, name, real, attention, **shrunken):
    options = {"attn_implementation": attention} if attention else {}
    torch.manual_seed(0)
    if real:
        model = family.from_pretrained(name, **options)
    else:
        model = family(family.config_class(**shrunken, **options))
    return model.half().eval().requires_grad_(False)


class Bert(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, ids, keep):
        return self.bert(ids, attention_mask=keep).last_hidden_state


def bert(real, attention="sdpa"):
    model = load(
        transformers.BertModel,
        "google-bert/bert-base-uncased",
        real,
        attention,
        vocab_size=2000,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
    )

    def padded(*lengths):
        keep = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return torch.randint(1000, 2000, keep.shape) * keep, keep.long()

    shape = {0: Dim("batch", max=64), 1: Dim("tokens", max=512)}
    layer = "bert.encoder.layer.1."
    return Case(
        Bert(model),
        [padded(12, 5), padded(3, 40, 17)],
        (shape, shape),
        ["bert.embeddings.LayerNorm", layer + "intermediate.dense", layer + "output.LayerNorm"],
    )


class Decoder(torch.nn.Module):
    """Writes its keys and values into buffers of a fixed length."""

    LENGTH = 64

    def __init__(self, gpt):
        super().__init__()
        self.gpt, config = gpt, gpt.config
        shape = (1, config.n_head, self.LENGTH, config.n_embd // config.n_head)
        for i in range(2 * config.n_layer):
            self.register_buffer(f"cache{i}", torch.zeros(shape).half())

    def forward(self, ids, positions):
        def update(keys, values, layer, *_, **__):
            return tuple(
                getattr(self, f"cache{2 * layer + i}").index_copy_(2, positions, new)
                for i, new in enumerate((keys, values))
            )

        cache = transformers.DynamicCache()
        cache.update = update
        future = torch.arange(self.LENGTH) > positions[:, None]
        mask = future.half()[None, None] * torch.finfo(torch.half).min
        return self.gpt(
            ids, past_key_values=cache, attention_mask=mask, position_ids=positions[None]
        ).logits


def decoder(real, attention="eager"):
    model = load(
        transformers.GPT2LMHeadModel,
        "distilbert/distilgpt2",
        real,
        attention,
        vocab_size=2000,
        n_embd=32,
        n_layer=2,
        n_head=2,
    )
    spans = [(0, 6), (6, 8), (8, 9), (9, 10)]
    calls = [(torch.randint(2000, (1, b - a)), torch.arange(a, b)) for a, b in spans]
    layer = "gpt.transformer.h.1."
    return Case(
        Decoder(model),
        calls,
        ({1: Dim.AUTO}, {0: Dim.AUTO}),
        [layer + "ln_1", layer + "attn.c_attn", layer + "mlp.c_fc"],
    )


class Classifier(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images):
        return self.net(images).logits


def resnet(real):
    model = load(
        transformers.ResNetForImageClassification,
        "microsoft/resnet-50",
        real,
        None,
        embedding_size=16,
        hidden_sizes=[16, 32],
        depths=[1, 2],
        layer_type="basic",
    )
    size = 224 if real else 32
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 9, 9), size, mode="bicubic")
    images[1, :, size // 2 :] = 0
    block = "net.resnet.encoder.stages.1.layers.0."
    return Case(
        Classifier(model),
        [(images.half(),)],
        None,
        [block + name for name in ("layer.0.convolution", "layer.0.normalization")]
        + [block + "shortcut.normalization"],
    )


CASES = {"bert": bert, "decoder": decoder, "resnet": resnet}


def overflowing(weight):
    """The weight, with every element as large as fp16 allows."""
    return torch.where(weight < 0, -65504, 65504).half()
