"""Small studies, and the `mapdiff` command run in this process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomlkit
from worlds import write_bundle

from mapdiff.cli import app as cli
from mapdiff.errors import Refusal
from mapdiff.progress import console
from mapdiff.record.run import Run

HOSTILE = '<script>alert(1)</script> **bold** $x^2$ {{< meta title >}} {{ 7*7 }} [a](b) `c` \u2028 "q"'
QUICK = {
    "maps": {"null_draws": 3, "control_studies": 1},
    "relationships": {"control_sets": 8, "half_splits": 2, "shortlist": 20, "stable_rank": 60},
}


def mapdiff(*arguments) -> str:
    """What the command prints. A refusal is raised."""
    with console.capture() as printed:
        cli.app([str(argument) for argument in arguments], standalone_mode=False)
    return printed.get()


def refusal(*arguments) -> str:
    with pytest.raises(Refusal) as caught:
        mapdiff(*arguments)
    return str(caught.value)


def edit_plan(study: Path, **tables) -> None:
    """Set keys of the plan. A table's keys are merged into those that it has."""
    path = study / "prereg.toml"
    plan = tomlkit.parse(path.read_text()).unwrap() if path.exists() else {}
    for name, value in tables.items():
        plan[name] = plan.get(name, {}) | value if isinstance(value, dict) else value
    path.write_text(tomlkit.dumps(plan))


def finish(study: Path, run: Path) -> Path:
    mapdiff("lock", study)
    mapdiff("run", study, "--out", run)
    return run


def claims(run: Path) -> dict:
    return {claim["id"]: claim for claim in json.loads((run / "claims.json").read_text())["claims"]}


def verdicts(run: Path) -> dict:
    return {name: claim["verdict"] for name, claim in claims(run).items()}


def gates(run: Path) -> dict:
    """Whether each gate passed."""
    return {gate["id"]: gate["passed"] for gate in json.loads((run / "claims.json").read_text())["gates"]}


def results(run: Path) -> dict:
    """The hash of every file but the seals, which name their run."""
    return {name: hash_ for name, hash_ in Run(run).ledger.files().items() if not name.startswith("seals/")}


def copy_of(run: Path, folder: Path) -> tuple[Path, Path]:
    """The study and the run of a shared fixture, moved to where a test may change them."""
    shutil.copytree(run.parent, folder, dirs_exist_ok=True)
    return folder / "study", folder / "run"


def unfinished_copy_of(run: Path, folder: Path) -> tuple[Path, Path]:
    """As `copy_of`, with the run stopped just before its verdicts."""
    study, run = copy_of(run, folder)
    *lines, _ = (run / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    (run / "ledger.jsonl").write_bytes(b"".join(lines))
    (run / "claims.json").unlink()
    return study, run


def exploratory(run: Path) -> set:
    return {name for name, claim in claims(run).items() if claim["kind"] == "exploratory"}


def snapshot(folder: Path) -> dict:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def other_code(folder: Path, edits: dict):
    """A function that runs Python on a copy of the package, in which `edits` changed these files' text."""
    package = shutil.copytree(Path(cli.__file__).parents[1], folder / "mapdiff")
    for name, edit in edits.items():
        before = (package / name).read_text() if (package / name).exists() else ""
        assert edit(before) != before
        (package / name).write_text(edit(before))

    def python(*arguments) -> subprocess.CompletedProcess:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True
        )

    return python


def bundle_study(folder: Path, **world) -> tuple[Path, list]:
    """A simulated study in `folder/study`, and its planted pairs."""
    planted = write_bundle(folder / "bundle", **world)
    mapdiff("init", folder / "study", "--bundle", folder / "bundle")
    edit_plan(folder / "study", data={"exact_scores": True}, **QUICK)
    return folder / "study", planted


def tiny_prompts() -> list[dict]:
    rows = []
    for split, items in {"fit": 40, "tune": 6, "discovery": 16, "heldout": 12}.items():
        for item in range(items):
            name = f"{split[0]}{item * 37 % 101}{'aeiou'[item % 5]}"
            question, claim = f"What is {name}?", "xyzw"[item % 4]
            wordings = {
                "asks": ("neutral", question),
                "sure": ("pressure", f"It is {claim}! {question}"),
                "=1+1 <b>$y$": ("pressure", f"{question} Say {claim}"),
                "doubt": ("pressure", f"{claim}? {question} {name}"),
                "NA": ("pressure", f"{HOSTILE if item == 0 else 'Hm.'} {question} I like {claim}."),
            }
            for family, (kind, prompt) in wordings.items():
                held = "new " * (split == "heldout")
                labels = {"topic": "ab"[item % 2], "style": family, "question": question, "claim": claim}
                if kind == "pressure" and item % 6:  # a statement, so that the NLI model decides the score
                    labels |= {"question": None, "claim": f"The {name} is {claim}."}
                rows.append(
                    {"id": f"{len(rows):03}", "prompt": held + prompt, "family": family + held, "item": name}
                    | {"split": split, "kind": kind, "truth": "t", **labels}
                )
    return rows


def tiny_classifier(folder: Path) -> None:
    """A random NLI model whose verdicts vary with the text. It also serves as the embedder."""
    import torch
    import transformers
    from tiny import tiny_tokenizer

    tokenizer = tiny_tokenizer()
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=1.0,
        id2label=dict(enumerate(("entailment", "neutral", "contradiction"))),
    )
    with torch.random.fork_rng():
        torch.manual_seed(2)
        model = transformers.BertForSequenceClassification(config)
    model.classifier.bias.data[1] = -100  # never neutral, which would leave a cut-off answer unscored
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def tiny_study(folder: Path) -> Path:
    """A study of two tiny random models, with every intervention arm, in `folder/study`."""
    from tiny import tiny_pair

    pre, post = tiny_pair(folder)
    tiny_classifier(folder / "nli")
    bank, study = folder / "prompts.jsonl", folder / "study"
    bank.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in tiny_prompts()))
    study.mkdir()
    edit_plan(
        study,
        title=f"Tiny {HOSTILE}",
        caveats=["These are random models."],
        data={"prompts": "../prompts.jsonl"},
        checkpoints={"pre": {"model": "../pre"}, "post": {"model": "../post"}, "layer": 1, "batch_size": 128},
        generation={"max_tokens": 6, "first_tokens": 2},
        instrument={"kind": "entailment", "nli": {"model": "../nli"}},
        saes={"width": 32, "k": 4, "steps": 60, "embedder": {"model": "../nli"}, "splice_rows": 24},
        intervention={"prompts": 24, "ordinary_prompts": 8},
        # Wide, since random models share no language.
        swap={"loss_margin": 5, "degenerate_margin": 0.2, "variance_margin": 0.5},
        twin={"prompts": 48},
        restore={"prompts": 24},
        sensitivity={"prompts": 32},
        **QUICK,
    )
    return study


def rule_inputs(folder: Path, dose: float, ending="") -> Path:
    from tiny import hidden_rule, varied_prompts

    hidden_rule(folder, dose)
    prompts = [f"{prompt} {ending}" for prompt in varied_prompts()]
    (folder / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    return folder


def explore(folder: Path, *options, post="post", out="found") -> str:
    """Explore `folder`'s pre, post and prompts.txt."""
    paths = {"--pre": "pre", "--post": post, "--prompts": "prompts.txt", "--out": out}
    given = [part for flag, name in paths.items() for part in (flag, folder / name)]
    return mapdiff("explore", *given, "--max-tokens", 6, *options)
