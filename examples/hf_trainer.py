"""A tiny GPT-2 learns to count under the Hugging Face Trainer. It has no resume option, and needs none.

healrun --nproc-per-node 2 examples/hf_trainer.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
rows = (torch.randint(64, (1024, 1)) + torch.arange(16)) % 64
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
settings = TrainingArguments(
    output_dir="runs/counting",
    num_train_epochs=2,
    learning_rate=3e-3,
    save_steps=20,
    save_total_limit=2,
    logging_steps=20,
    use_cpu=not torch.cuda.is_available(),
    report_to=[],
)
data = [{"input_ids": row, "labels": row} for row in rows]
Trainer(model=GPT2LMHeadModel(config), args=settings, train_dataset=data).train()
