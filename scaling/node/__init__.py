"""What launch/node.sh runs on each node of a job: programs in turn, each under torchrun."""
