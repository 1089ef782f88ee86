"""`explore`'s memory at a large vocabulary, for long answers against short ones."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from validation.benchmarks.analyses import MAPDIFF, apart, run_measured
from validation.benchmarks.figures import Figure

SHORT = 16


def vocabulary(size: int = 150_000, prompts: int = 24, long: int = 160) -> list[Figure]:
    """A narrow random model never ends an answer, and its weights take no room."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        apart(_save_pair, folder, size)
        questions = pd.DataFrame({"prompt": [f"What is {number} plus one?" for number in range(prompts)]})
        questions.to_csv(folder / "prompts.csv", index=False)
        peaks = {}
        answers = {}
        for tokens in (SHORT, long):
            out = folder / f"explored-{tokens}"
            options = {name: folder / name for name in ("pre", "post")}
            options |= {"prompts": folder / "prompts.csv", "out": out, "max-tokens": tokens}
            arguments = [f"--{name}={value}" for name, value in options.items()]
            _, peaks[tokens] = run_measured([*MAPDIFF, "explore", *arguments])
            answers[tokens] = pd.read_parquet(out / "answers.parquet").text
    goes_on = [whole.startswith(opening) for opening, whole in zip(*answers.values(), strict=True)]
    return [
        Figure(f"memory at {long} tokens against {SHORT}", peaks[long] / peaks[SHORT], at_most=1.33),
        Figure("share of short answers that open the long ones", sum(goes_on) / len(goes_on), at_least=0.95),
        *(Figure(f"GB at {tokens} tokens", peak) for tokens, peak in peaks.items()),
    ]


def _save_pair(folder: Path, size: int) -> None:
    from validation.benchmarks.random_models import save_lora, save_narrow_llama

    save_lora(save_narrow_llama(folder / "pre", 4, size), folder / "post", 0.05)
