"""NVIDIA's nccl-tests: its text from 2019 on, and its JSON."""
