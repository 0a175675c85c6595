"""A fine-tune of a GPT-2 under each trainer, in which one module's output can be made to grow."""

import dataclasses
import logging

import lightning
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision

from halfwatch.integrations import lightning as for_lightning
from halfwatch.integrations import transformers as for_transformers

GROWING = "transformer.h.1.mlp.c_proj"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def tiny_gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.2, resid_pdrop=0.0)
    return transformers.GPT2LMHeadModel(config)


def tiny_texts():
    return torch.randint(64, (512, 8), generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass
class FineTune:
    """Autocast with fp16 has a GradScaler. `growth` multiplies the weight before each step."""

    folder: object
    model: torch.nn.Module = dataclasses.field(default_factory=tiny_gpt2)
    texts: torch.Tensor = dataclasses.field(default_factory=tiny_texts)
    steps: int = 4
    autocast: torch.dtype | None = torch.half
    growth: object = lambda step: 1
    accumulate: int = 1
    checkpointing: bool = False
    ranks: int = 1
    after_step: object = lambda step: None

    def __post_init__(self):
        self.step = 0
        self.logs = []
        self.overflowed_at = None  # as a plain hook sees it
        self.model.get_submodule(GROWING).register_forward_hook(self._look)
        if self.checkpointing:
            self.model.gradient_checkpointing_enable()

    def _look(self, module, args, output):
        if self.overflowed_at is None and output.isinf().any():
            self.overflowed_at = self.step

    def _begin(self, step):
        self.step = step
        self.model.get_submodule(GROWING).weight.data *= self.growth(step)

    def with_transformers(self, *callbacks):
        run = self

        class Hooks(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                run._begin(state.global_step)

            def on_step_end(self, args, state, control, **_):
                run.after_step(run.step)

            def on_log(self, args, state, control, logs, **_):
                run.logs.append(dict(logs))

        arguments = transformers.TrainingArguments(
            self.folder,
            max_steps=self.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=self.accumulate,
            fp16=self.autocast == torch.half,
            bf16=self.autocast == torch.bfloat16,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            ddp_backend="gloo" if self.ranks > 1 else None,
            ddp_find_unused_parameters=False,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in self.texts]
        self.trainer = transformers.Trainer(
            self.model, arguments, train_dataset=data, callbacks=[Hooks(), *callbacks]
        )
        self.trainer.remove_callback(transformers.PrinterCallback)
        if self.autocast == torch.half:  # accelerate sets this up only for a GPU
            self.trainer.accelerator.scaler = torch.GradScaler("cpu")
            self.trainer.accelerator.native_amp = True
        self.trainer.train()

    def with_lightning(self, *callbacks):
        run = self

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.transformer, self.lm_head = run.model.train().transformer, run.model.lm_head

            def on_train_batch_start(self, batch, index):
                if index % run.accumulate == 0:
                    run._begin(self.global_step)

            def training_step(self, ids):
                logits = self.lm_head(self.transformer(ids, use_cache=False)[0])
                return torch.nn.functional.cross_entropy(logits[:, :-1].mT.float(), ids[:, 1:])

            def on_train_batch_end(self, *_):
                if self.global_step > run.step:
                    run.after_step(run.step)

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), 5e-5)

        class Logger(lightning.pytorch.loggers.Logger):
            name = version = "test"

            def log_hyperparams(self, params):
                pass

            def log_metrics(self, metrics, step):
                run.logs.append({"step": step, **metrics})

        precision = {torch.half: "16-mixed", torch.bfloat16: "bf16-mixed"}.get(self.autocast)
        torch.manual_seed(0)
        self.trainer = lightning.Trainer(
            accelerator="cpu",
            devices=self.ranks,
            strategy="ddp" if self.ranks > 1 else "auto",
            plugins=[MixedPrecision(precision, "cpu")] if precision else [],
            max_steps=self.steps,
            accumulate_grad_batches=self.accumulate,
            gradient_clip_val=1,
            callbacks=list(callbacks),
            logger=Logger(),
            default_root_dir=self.folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        self.trainer.fit(Module(), torch.utils.data.DataLoader(self.texts, batch_size=2))


TRAINERS = {
    "transformers": (FineTune.with_transformers, for_transformers.HalfwatchCallback),
    "lightning": (FineTune.with_lightning, for_lightning.HalfwatchCallback),
}
