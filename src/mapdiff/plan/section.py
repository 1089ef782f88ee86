"""Building blocks of the plan."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator


class Section(BaseModel):
    """A table of the plan. The docstring under each field is its reference text and its comment."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Threshold(Section):
    """A number that decides something, with its basis. A bare number is `ungrounded`."""

    value: float = Field(ge=0)
    basis: Literal["measured", "prior", "convention", "ungrounded"] = "ungrounded"
    source: str = ""

    @model_validator(mode="before")
    @classmethod
    def _bare_number(cls, given: Any) -> Any:
        return {"value": given} if isinstance(given, int | float | str) else given

    @model_validator(mode="after")
    def _grounded(self) -> Self:
        if self.basis in ("measured", "prior") and not self.source:
            raise ValueError(f'basis "{self.basis}" needs a source: the artifact or the publication')
        return self


def unset(**constraints: Any) -> Any:
    """A key that is left out of a dump unless it is set, so that the seals of earlier plans stay the same."""
    return Field(None, exclude_if=lambda value: value is None, **constraints)


def convention(value: float) -> Threshold:
    return Threshold(value=value, basis="convention")


def _inside(subfolder: str) -> str:
    path = PurePosixPath(subfolder)
    if path.is_absolute() or ".." in path.parts or "\\" in subfolder or not path.parts:
        raise ValueError('give a path inside the repository or folder, such as "runs/checkpoint-20"')
    return str(path)


Subfolder = Annotated[str, AfterValidator(_inside)]


class Source(Section):
    """A model on the Hugging Face hub or in a folder."""

    model: str
    """A hub name, or a folder, relative to the plan."""
    revision: str | None = Field(None, pattern="^[0-9a-f]{40}$")
    """The full commit hash. A hub model needs one; a folder is sealed by its files' hashes."""
    subfolder: Subfolder | None = None
    """Where in the repository or folder the model is. Nothing outside it is listed or downloaded."""
    trust_remote_code: bool = False
    """Whether code in the model's repository may run."""


class Stored(Section):
    """Files on the Hugging Face hub or in a folder."""

    repo: str
    """A hub name, or a folder, relative to the plan."""
    repo_type: Literal["dataset", "model"] = "dataset"
    """The kind of hub repository: "dataset" or "model"."""
    revision: str | None = Field(None, pattern="^[0-9a-f]{40}$")
    """The full commit hash. A hub repository needs one."""
    subfolder: Subfolder | None = None
    """Where in the repository or folder the files are. Nothing outside it is listed or downloaded."""
    sha256: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = {}
    """The hashes that files must have, by their names under the subfolder."""
