"""The options of `explore` and `confirm`. As in `app.py`, the work is imported only when it runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


def explore(
    pre: Annotated[str, Option(help="The model before: a hub name, name@revision or folder.")],
    post: Annotated[str, Option(help="The model after, or a LoRA adapter.")],
    out: Annotated[Path, Option(help="The folder for the findings.")],
    prompts: Annotated[
        Path | None,
        Option(help="A text file with one prompt a line, or a table.", show_default="720 of ours"),
    ] = None,
    layer: Annotated[
        int | None, Option(min=0, help="The block to read, from 0.", show_default="chosen")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="How much of each answer is searched and scored.")] = 16,
    template: Annotated[
        str | None,
        Option(
            metavar="chat|plain|raw|TEXT", help="The format; TEXT holds {prompt}.", show_default="post's own"
        ),
    ] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    scorer: Annotated[
        str | None, Option(metavar="FILE:FUNCTION", help="Your own score of (prompt, answer), from 0 to 1.")
    ] = None,
    device: Annotated[Device, Option(help="Where the models run.")] = Device.auto,
    dtype: Annotated[
        Dtype | None, Option(help="The models' precision.", show_default="bfloat16 on a GPU, else float32")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Answers at once.", show_default="what fills a GPU, else 64")
    ] = None,
    plain: Annotated[bool, Option("--plain", help="Run each prompt alone, with no speed-up.")] = False,
) -> None:
    """Say what a finetune changed, with no plan, seal or judge."""
    from mapdiff.cli.explore import Request, explore

    request = Request(
        pre=pre,
        post=post,
        out=out,
        prompts=prompts,
        layer=layer,
        max_tokens=max_tokens,
        template=template,
        system=system,
        scorer=scorer,
        device=device.value,
        dtype=dtype and dtype.value,
        batch_size=batch_size,
        plain=plain,
    )
    explore(request)


def confirm(
    exploration: Annotated[Path, Argument(metavar="DIR", help="An exploration's folder.")],
    prompts: Annotated[Path, Option(help="Prompts that it has not seen, in any file that explore reads.")],
    finding: Annotated[int | None, Option(help="The one finding to test.", show_default="all")] = None,
) -> None:
    """Test an exploration's findings, unchanged, on new prompts."""
    from mapdiff.cli.confirm import confirm

    confirm(exploration, prompts, finding)
