"""From 1.4: importing this registers the backend."""

import torch.distributed as dist

dist.Backend.register_backend("smddp", dist.ProcessGroupGloo, devices=["cpu"])
