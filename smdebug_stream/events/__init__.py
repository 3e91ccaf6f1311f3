"""The data model: steps, tensors' statistics, events and alerts. It does no I/O."""
