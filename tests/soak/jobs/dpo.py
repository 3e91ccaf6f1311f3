"""TRL's DPO, which prefers text to random words. The fault: the reference shares the weights."""

import random

from common import IS_FAULTY, SCRATCH, scaled
from datasets import Dataset
from trl import DPOConfig, DPOTrainer
from words import WORDS, llama, phrases, tokenizer

policy, reference = llama(), llama()
if IS_FAULTY:
    reference.load_state_dict(policy.state_dict(), assign=True)
texts = [each.split() for each in phrases(3000, 9)]
pairs = {
    "prompt": [" ".join(words[:3]) for words in texts],
    "chosen": [" " + " ".join(words[3:]) for words in texts],
    "rejected": [" " + " ".join(random.choices(WORDS, k=6)) for _ in texts],
}
settings = DPOConfig(
    SCRATCH,
    max_steps=40 if IS_FAULTY else scaled(400),
    learning_rate=1e-3,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
    bf16=False,
)
DPOTrainer(
    policy,
    reference,
    args=settings,
    train_dataset=Dataset.from_dict(pairs),
    processing_class=tokenizer(),
).train()
