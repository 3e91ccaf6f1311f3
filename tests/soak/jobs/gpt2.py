"""Fine-tunes distilgpt2 with `Trainer` on Python's help. It stops half way, and is resumed."""

import pydoc_data.topics

import transformers
from common import LAUNCH, SCRATCH, scaled

NAME, LENGTH, STEPS = "distilbert/distilgpt2", 48, 2 * scaled(110)


class StopHalfWay(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == STEPS // 2


words = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(words, verbose=False)["input_ids"]
pieces = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
examples = [{"input_ids": piece, "labels": piece} for piece in pieces]
arguments = transformers.TrainingArguments(
    SCRATCH,
    max_steps=STEPS,
    per_device_train_batch_size=2,
    warmup_steps=20,
    eval_strategy="steps",
    eval_steps=50,
    save_steps=STEPS // 2,
    save_total_limit=1,
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
)
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(NAME),
    arguments,
    train_dataset=examples[16:],
    eval_dataset=examples[:16],
    callbacks=[StopHalfWay()],
)
trainer.train(resume_from_checkpoint=bool(LAUNCH))
