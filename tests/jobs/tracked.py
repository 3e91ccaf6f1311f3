"""Two ranks, the first of which logs to W&B and MLflow. Rank 1's input has a NaN at step 20."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
if rank == 0:
    import mlflow
    import wandb

    wandb.init(project="poems", group="week-3", name="mine")
    mlflow.set_experiment("poems")
    mlflow.start_run(run_name="mine")

torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(25):
    x = torch.randn(8, 4) * (float("nan") if (rank, step) == (1, 20) else 1)
    loss = torch.nn.functional.mse_loss(model(x), torch.ones(8, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        wandb.log({"own": step})
        mlflow.log_metric("own", step, step=step)
if rank == 0:
    wandb.finish()
    mlflow.end_run()
dist.barrier()
dist.destroy_process_group()
