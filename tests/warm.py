"""Imported by the server that forks the tests' ranks: composing takes most of a short launch."""

from scaling.config.compose import changed, load_settings

for model in ("gpt-tiny", "gpt-micro"):
    changed(load_settings(["device=cpu", f"model={model}"]))
