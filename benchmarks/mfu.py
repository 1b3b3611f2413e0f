"""gpt-small in bf16 on an H100, against a plain eager loop."""

from collections.abc import Iterator

from benchmarks.launches import PLAIN, alternate, product, python, verdict
from scaling.study.launchers.local import ask_torch

STEPS, BATCH = 50, 32


def gpt_small() -> Iterator[bool]:
    if not any("H100" in gpu.name for gpu in ask_torch().gpus[:1]):
        print("gpt-small in bf16: not run, for it needs an H100")
        return
    tuned = ["device=cuda", "model=gpt-small", "precision=bf16", "train.compile=true"]
    mfus = []

    def ours() -> dict[str, float]:
        result = product(1, "train", *tuned, f"train.steps={STEPS}", f"train.batch_size={BATCH}")
        mfus.append(result["mfu"])
        return {"step": result["step_time_s"]}

    found = alternate(ours, lambda: {"step": float(python(PLAIN / "amp.py", STEPS, BATCH))}, 3)
    speed, mfu = 1 / found["step"][2], sorted(mfus)[1]
    yield verdict(
        "gpt-small in bf16", f"{speed:.2f} times a plain loop", "at least 1.3", speed >= 1.3
    )
    yield verdict("its MFU", f"{mfu:.1%}", "at least 45%", mfu >= 0.45)
