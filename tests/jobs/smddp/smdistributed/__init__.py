"""Stand-ins for SMDDP, which runs only on SageMaker: its documented calls, over Gloo and Horovod."""
