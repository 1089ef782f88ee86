"""Install mapdiff outside the checkout, and take a tiny study from its plan to its site.

    .venv/bin/python .ci/check_wheel.py [SOURCE]

SOURCE is what pip installs, such as a git URL. By default it is a wheel built from this checkout.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))


def install(source: str, folder: Path) -> None:
    venv.create(folder, symlinks=True)
    pip("--python", folder / "bin" / "python", "install", "--no-deps", source)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (installed,) = metadata.distributions(name="mapdiff", path=[str(packages)])
    link_dependencies(installed, packages)


def pip(*arguments: str | Path) -> None:
    options = ["--quiet", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", *options, *arguments], check=True)


def link_dependencies(package: metadata.Distribution, packages: Path) -> None:
    """Borrow from this environment only what the package declares: neither the checkout nor a dev tool."""
    waiting = [(package, "")]
    seen = set()
    while waiting:
        parent, extra = waiting.pop()
        for needs in map(Requirement, parent.requires or []):
            if needs.marker and not needs.marker.evaluate({"extra": extra}):
                continue
            dependency = metadata.distribution(needs.name)
            assert needs.specifier.contains(dependency.version, prereleases=True), (
                f"{needs}, not {dependency.version}"
            )
            new = {(dependency.name, name) for name in ("", *needs.extras)} - seen
            seen |= new
            waiting += [(dependency, name) for _, name in new]
    for name in {name for name, _ in seen}:
        dependency = metadata.distribution(name)
        for top in {file.parts[0] for file in dependency.files or []} - {"..", "__pycache__"}:
            if not (packages / top).is_symlink():  # a namespace, which several share
                (packages / top).symlink_to(str(dependency.locate_file(top)))


def use(environment: Path, work: Path) -> None:
    from studies import tiny_study

    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # `make setup` puts Quarto beside this Python.
    variables["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    variables |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

    def call(program: str, *arguments: str) -> str:
        command = [environment / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=work, env=variables, text=True)

    package = Path(call("python", "-c", "import mapdiff; print(mapdiff.__path__[0])").strip())
    assert package.is_relative_to(environment), f"mapdiff came from {package}"
    published = (ROOT / "prereg" / record.name / "history.jsonl" for record in ROOT.glob("analyses/*"))
    for file in (*ROOT.glob("prereg/*/prereg.toml"), *filter(Path.is_file, published)):
        name = file.relative_to(ROOT)
        assert (package / "_shipped" / name).is_file(), f"Add {name} to the wheel in pyproject.toml."

    tiny_study(work)
    call("mapdiff", "lock", "study")
    call("mapdiff", "run", "study", "--out", "run")
    assert "Every verdict was recomputed" in call("mapdiff", "verify", "run")
    call("mapdiff", "report", "run")
    for name in ("index.html", "assets/report.css", "figures/parts.svg", "artifacts/claims.json"):
        assert (work / "run" / "site" / name).is_file(), name
    assert (package / "explore" / "prompts.csv").is_file()
    options = "--pre pre --post post --prompts prompts.jsonl --max-tokens 4 --out found"
    assert "found/site/index.html" in call("mapdiff", "explore", *options.split())
    # This reads the quickstart's plan and prompts, and needs none of its models.
    assert "behavior_changed" in call("mapdiff", "power", "quickstart", "--pilot", "run")


def main() -> None:
    with TemporaryDirectory(prefix="mapdiff-wheel-") as scratch:
        folder = Path(scratch).resolve()
        if not (sources := sys.argv[1:]):
            pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
            sources = [str(wheel) for wheel in folder.glob("*.whl")]
        install(sources[0], folder / "environment")
        (folder / "work").mkdir()
        use(folder / "environment", folder / "work")
    print("Installed outside the checkout, mapdiff ran, verified and rendered a tiny study.")


if __name__ == "__main__":
    main()
