"""Cross-validation of a regression with unscaled targets. Each fold begins from the same seed."""

import torch
from common import SCRATCH, scaled
from sklearn import datasets, model_selection
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

features, progression = datasets.load_diabetes(return_X_y=True)
patients = TensorDataset(*(torch.tensor(each).float() for each in (features * 20, progression)))
criterion = nn.MSELoss()

for fold, (training, held_out) in enumerate(model_selection.KFold(5).split(features)):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    loader = DataLoader(Subset(patients, training.tolist()), 16, shuffle=True, drop_last=True)
    x, y = patients[held_out]
    best = torch.inf
    for _ in range(scaled(80)):
        for batch, target in loader:
            optimizer.zero_grad()
            criterion(net(batch)[:, 0], target).backward()
            optimizer.step()
        with torch.no_grad():
            if (error := criterion(net(x)[:, 0], y)) < best:
                best = error
                torch.save(net.state_dict(), SCRATCH / "best.pt")
    net.load_state_dict(torch.load(SCRATCH / "best.pt"))
    print(fold, float(best))
