"""A VAE on patches of two photographs, under Lightning: a loss scaler, warm restarts, annealing."""

import lightning
import numpy as np
import torch
from common import SCRATCH, scaled
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d
from torch import nn
from torch.utils.data import DataLoader


class Vae(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(192, 64), nn.SiLU(), nn.Linear(64, 16))
        self.decoder = nn.Sequential(nn.Linear(8, 64), nn.SiLU(), nn.Linear(64, 192), nn.Sigmoid())

    def forward(self, patches):
        mean, log_variance = self.encoder(patches).float().chunk(2, 1)
        again = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return (again - patches).square().sum(1).mean(), divergence

    def training_step(self, patches):
        error, divergence = self(patches)
        return error + min(self.global_step / 1000, 1) * 0.1 * divergence

    def validation_step(self, patches):
        self.log("error", self(patches)[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 2e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 600)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


lightning.seed_everything(0)
photographs = datasets.load_sample_images().images
cut = [extract_patches_2d(each, (8, 8), max_patches=3200, random_state=0) for each in photographs]
patches = torch.from_numpy(np.concatenate(cut)).flatten(1)[torch.randperm(6400)] / 255
scaler = torch.amp.GradScaler("cpu", growth_interval=200)
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=scaled(25),
    default_root_dir=SCRATCH,
    logger=False,
    enable_progress_bar=False,
    plugins=lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler),
)
trainer.fit(Vae(), DataLoader(patches[:6000], 32, shuffle=True), DataLoader(patches[6000:], 100))
