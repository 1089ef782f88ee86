"""The plan's `[stored]` table: captures and generations made elsewhere, and what they must pass."""

from typing import Literal

from pydantic import Field

from mapdiff.plan.section import Section, Stored, Subfolder, Threshold, convention, unset


class File(Section):
    """A stored file."""

    path: Subfolder
    """Its name under the source's subfolder."""
    bytes: int | None = Field(None, ge=1)
    """Its published size."""


class Tensor(File):
    """One tensor of a stored `.pt` file."""

    tensor: str
    """The pooling: the states are `arms[tensor][checkpoints.layer]`."""
    unit: str | None = None
    """What the file's `unit` must name. It never decides whose weights the states are taken for."""


class Cells(Section):
    """The two contexts and the four weight × text cells, under the names of a bundle's tensors."""

    context_pre: Tensor
    context_post: Tensor
    answer_pre: Tensor
    answer_post: Tensor
    answer_pre_on_post_text: Tensor
    answer_post_on_pre_text: Tensor


class Generations(Section):
    """Each checkpoint's greedy answers, in files named `raw_rows_NNNN.jsonl`."""

    pre: Subfolder
    """The folder with pre's."""
    post: Subfolder
    """The folder with post's."""
    shards: int = Field(ge=1)
    """Files in each folder."""
    max_tokens: int = Field(ge=1)
    """The longest stored answer, which also bounds those captured afresh."""

    def names(self, checkpoint: str) -> list[str]:
        return [f"{getattr(self, checkpoint)}/raw_rows_{shard:04}.jsonl" for shard in range(self.shards)]


Figure = Literal[
    "validation_rows",
    "test_rows",
    "r2_pre",
    "r2_post",
    "identity_bias_r2_pre",
    "top1_pre",
    "cosine_top1_pre",
    "direct_r2_own_text",
    "direct_r2_pre_text",
    "weights_share",
    "text_share",
    "interaction_share",
    "context_movement",
]


class Published(Section):
    """What was published from these files. It is shown beside the import's figures, and gates nothing."""

    penalty: float = Field(gt=0)
    """The published maps' ridge penalty."""
    direct_tensor: str | None = None
    """The direct predictors' input, if not pre's context state: another pooling in `answer_pre`'s file."""
    figures: dict[Figure, float] = Field(min_length=1)
    """The published values, by the names in the Qwen study's plan."""


class Captures(Section):
    """Stored captures of general prompts, which join the bank's `fit` and `tune` rows once checked."""

    source: Stored
    """Where the files are, with the hashes that were published."""
    prompts: File
    """The JSON file of prompts. It must be the pinned one, whatever `on_failure` says."""
    rows: int = Field(ge=1)
    """Rows in every file."""
    width: int = Field(ge=1)
    """The width of the states."""
    states: Cells
    """A tensor for each of a bundle's six names, from `context_pre` to `answer_post_on_pre_text`."""
    generations: Generations
    """The token ids that the states were captured on."""
    published: Published | None = None
    """The figures to compare with."""
    tune_share: float = Field(0.125, gt=0, lt=1)
    """The share of the distinct prompts that are `tune` rows. The rest are `fit` rows."""
    on_failure: Literal["stop", "capture_afresh"] = "stop"
    """After a failed check, "stop" the run, or set all the stored states aside and "capture_afresh"."""
    recapture_rows: int = Field(128, ge=2)
    """Rows that are captured again from their stored token ids, and compared."""
    least_cosine: Threshold = convention(0.995)
    """The least cosine of any such row with its stored state, and between a repeated prompt's contexts."""
    median_cosine: Threshold = convention(0.9995)
    """The least median of those rows' cosines."""
    change_cosine: Threshold = Threshold(value=0.9)
    """The least median cosine between the stored post minus pre and that of the study's unmerged post."""
    change_size: Threshold | None = unset()
    """The least share of the unmerged post's change that the stored change keeps, along its direction."""

    def names(self) -> list[str]:
        """Every file, once."""
        pinned = [self.prompts.path, *(tensor.path for _, tensor in self.states)]
        return list(dict.fromkeys([*pinned, *self.generations.names("pre"), *self.generations.names("post")]))
