"""Logs to every tracker, as its first argument's folder. From step 10 on, all rewards are 0."""

import os
import sys

FOLDER = sys.argv[1]
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_DIR=FOLDER)
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true")

import lightning  # noqa: E402
import numpy as np  # noqa: E402
import tensorboardX  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
import wandb  # noqa: E402
from mlflow import log_metric, log_metrics, set_tracking_uri  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.tensorboard import SummaryWriter  # noqa: E402


def by_hand():
    wandb.init()
    set_tracking_uri(f"file://{FOLDER}/mlflow")
    board, other_board = SummaryWriter(f"{FOLDER}/a"), tensorboardX.SummaryWriter(f"{FOLDER}/b")
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(35):
        loss = model(torch.randn(8, 4)).square().mean()
        board.add_scalar("in_step", torch.tensor(step), 1000 * step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        reward = 0.5 * (step < 10)
        wandb.log({"reward": reward, "nested": {"a": np.float32(step)}, "text": "private"})
        wandb.log({"list": [1, 2], "shared": step})
        board.add_scalar(tag="shared", scalar_value=step, global_step=step)
        other_board.add_scalars("group", {"a": step}, step)
        log_metric("reward_std", reward)
        log_metrics({"batch": step}, step)
    wandb.finish()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}

    def training_step(self, batch, number):
        self.log("from_lightning", float(number))
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def by_trainers():
    data = [{"x": x} for x in torch.randn(24, 2)]
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=1, log_every_n_steps=1, default_root_dir=FOLDER, accelerator="cpu", **quiet
    )
    trainer.fit(Regression(), torch.utils.data.DataLoader(data, 8))
    arguments = transformers.TrainingArguments(
        FOLDER, num_train_epochs=1, logging_steps=1, report_to="tensorboard", save_strategy="no"
    )
    arguments.use_cpu = True
    transformers.Trainer(Regression(), arguments, train_dataset=data).train()


by_hand()
by_trainers()
