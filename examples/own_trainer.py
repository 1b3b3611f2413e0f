"""A Hugging Face Trainer script. The two lines that mention `scaling` are all that the meter needs.

scaling study experiment=weak command=examples/own_trainer.py
"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import scaling

shape = {"n_layer": 2, "n_embd": 128, "n_head": 4, "n_positions": 64, "vocab_size": 256}
model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
data = [{"input_ids": text, "labels": text} for text in torch.randint(256, (4096, 64))]
arguments = TrainingArguments(
    output_dir=tempfile.gettempdir(),
    per_device_train_batch_size=8,
    max_steps=100,
    save_strategy="no",
    report_to="none",
    use_cpu=not torch.cuda.is_available(),
)
Trainer(model, arguments, train_dataset=data, callbacks=[scaling.MeterCallback()]).train()
