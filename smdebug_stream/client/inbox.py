from .subscription import Gap as Gap
