"""distilgpt2 in fp16 under each trainer: healthy, and with one module that is made to grow."""

import sys
import tempfile

import torch
import transformers

from fine_tuning import GROWING, TRAINERS, FineTune
from sentences import OTHERS

NAME = "distilbert/distilgpt2"
EVERY, STEPS, GROWTH = 2, 30, 1.2


def fine_tune(name, growth):
    train, Callback = TRAINERS[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, resid_pdrop=0.0)
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(" ".join(OTHERS)).input_ids
    texts = torch.tensor(ids).unfold(0, 8, 2)
    callback, foreseen = Callback(every=EVERY), {}

    def look_ahead(step):
        for trend in callback.report.trends:
            if trend.scope == GROWING and trend.step == step:
                foreseen[step] = trend.overflow_step

    with tempfile.TemporaryDirectory() as folder:
        run = FineTune(folder, model, texts, STEPS, growth=lambda _: growth, after_step=look_ahead)
        train(run, callback)
    return callback.report, run.overflowed_at, foreseen


def main():
    right = True
    for name in TRAINERS:
        report, _, _ = fine_tune(name, 1)
        print(f"{name}, healthy: {str(report).splitlines()[0]}; {len(report.trends)} trends")
        right &= report.ok and not report.trends
        report, overflow, foreseen = fine_tune(name, GROWTH)
        found = [(one.step, one.scope, one.op) for one in report.findings]
        print(f"{name}, growing: overflows in step {overflow}; found {found}")
        print(f"  foreseen, by step: {foreseen}", flush=True)
        right &= found == [(overflow, GROWING, "aten::addmm")] and min(foreseen) < overflow
    return right


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
