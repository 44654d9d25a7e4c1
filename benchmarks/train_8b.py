"""`llama-8b` with every parameter trained, on one GPU. Needs 80 GB there, and 80 GB on the host."""

from collections.abc import Iterator

from benchmarks.harness import Row
from benchmarks.trainer_runs import train

_FLAGS = "--model llama-8b --batch 32 --seq 4096 --accumulate 16 --remat --offload optimizer --no-pack"
_LEAST_TOKENS_A_SECOND = 7000.0


def run(flags: str = _FLAGS) -> Iterator[Row]:
    # The first two steps of a long run's warm-up: at the full rate, Adam's first step overshoots.
    _, (first, second) = train(f"{flags} --steps 2 --warmup 2000")
    losses = f"the loss goes from {first['loss']:.3f} to {second['loss']:.3f}"
    if not second["loss"] < first["loss"]:
        raise AssertionError(f"At {second['tokens_per_second']} tokens/s, {losses}, and should fall.")
    yield Row(
        "llama-8b, 131,072 tokens a step", second["tokens_per_second"], _LEAST_TOKENS_A_SECOND, "the target",
        unit="tokens/s", higher_is_better=True, target=1.0, note=losses,
    )  # fmt: skip
