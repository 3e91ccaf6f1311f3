"""The Operator contract, its runner, the configuration, and actions. No Ray."""
