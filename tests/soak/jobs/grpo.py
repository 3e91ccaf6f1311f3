"""TRL's GRPO, which rewards short words. The fault: the grader gives only 0 from step 30 on."""

from common import IS_FAULTY, SCRATCH, scaled
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from words import llama, phrases, tokenizer


def short_words(completions, trainer_state, **_):
    is_down = IS_FAULTY and trainer_state.global_step >= 30
    return [0.0 if is_down else sum(len(w) < 3 for w in text.split()) / 4 for text in completions]


settings = GRPOConfig(
    SCRATCH,
    max_steps=70 if IS_FAULTY else scaled(250),
    learning_rate=2e-3,
    per_device_train_batch_size=16,
    num_generations=8,
    max_completion_length=4,
    logging_steps=2,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
)
prompts = Dataset.from_dict({"prompt": phrases(1000, 3)})
GRPOTrainer(llama(), short_words, settings, prompts, processing_class=tokenizer()).train()
