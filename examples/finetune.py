"""Fine-tune a model on a text file with a package's kernels, and save a stock checkpoint.

kernelgen optimize HuggingFaceTB/SmolLM2-135M-Instruct --out smol
python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct smol LICENSE --lora
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments

import kernelgen


class MatrixDecayTrainer(Trainer):
    """`Trainer` decays no weight with a norm in its path, which a fused MLP's weights have."""

    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        return [name for name, parameter in model.named_parameters() if parameter.ndim > 1]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id or a checkpoint's folder")
    parser.add_argument("kernel", help="a kernelgen project")
    parser.add_argument("text", type=Path, help="what to train on")
    parser.add_argument("--out", default="finetuned")
    parser.add_argument("--lora", action="store_true", help="train an adapter, then merge it")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"))["input_ids"])
    samples = [row for row in tokens.split(args.length) if len(row) == args.length]
    if not samples:
        parser.error(f"{args.text} has {len(tokens)} tokens: lower --length.")

    model = kernelgen.from_pretrained(args.model, kernel=args.kernel, dtype=torch.float32)
    if args.lora:
        from peft import LoraConfig, get_peft_model

        # "all-linear" finds merged projections, which their stock names would miss.
        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))

    settings = TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=5e-4 if args.lora else 2e-5,
        weight_decay=0.01,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
        logging_steps=5,
        save_steps=10,
        save_total_limit=1,
    )
    dataset = [{"input_ids": row, "labels": row} for row in samples]
    trainer = MatrixDecayTrainer(model, settings, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=args.resume)

    (model.merge_and_unload() if args.lora else model).save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    print(f"{args.out} loads in stock Transformers, with or without the kernels.")


if __name__ == "__main__":
    main()
