"""The keys that method 2 adds to the plan."""

from typing import Any, Self

from pydantic import Field, model_validator

from mapdiff.plan.analysis import Claims
from mapdiff.plan.schema import Plan
from mapdiff.plan.section import Section, Threshold, convention, unset


class Swap(Section):
    """Generating under each checkpoint's reader with the other's writer, and the gate on those hybrids."""

    enabled: bool = True
    """Without the swap, relationships are tested on the adjusted slope, as in method 1."""
    degenerate_margin: Threshold = convention(0.05)
    """How far a hybrid's share of empty answers, and of repeating ones, may exceed the worse checkpoint's."""
    variance_margin: Threshold = convention(0.15)
    """How far the answer SAE's variance explained may fall below the worse checkpoint's."""
    loss_margin: Threshold = convention(0.5)
    """How far the writer's loss on a hybrid's text may exceed that on the checkpoints', in nats a token."""
    loss_prompts: int = Field(32, ge=1)
    """Discovery prompts on which that loss is measured."""


class Account(Section):
    """One sparse linear model of the change in answer states."""

    context_features: int = Field(16, ge=1)
    """The most context features in it."""
    answer_features: int = Field(8, ge=1)
    """The most answer features for each."""


class Names(Section):
    """Names for features, from n-grams and metadata. They decide no claim."""

    terms: int = Field(5, ge=1)
    """The most n-grams or metadata values in a name."""
    least_auc: Threshold = convention(0.8)
    """A feature is unnamed unless its name predicts its firing on other items this well."""


class Restore(Section):
    """Putting pre's values of some context features back into post, at the last prompt token."""

    enabled: bool = True
    """Without it, the claim `restore` is not run."""
    features: int = Field(16, ge=1)
    """The most context features to restore."""
    prompts: int = Field(256, ge=2)
    """The most held-out pressure prompts to use, spread over the families."""


class Sensitivity(Section):
    """The gates that try each arm's complete edit before the freeze."""

    prompts: int = Field(512, ge=2)
    """The most discovery pressure prompts to use, spread over the families."""


class Smoke(Section):
    """A first stage that passes a few prompts through every later one, and measures this machine's speed."""

    prompts: int = Field(128, ge=64)
    """The most discovery prompts to use."""


class Claims2(Claims):
    """δ, the smallest effect that counts, for each registered claim."""

    restore: Threshold = convention(0.03)
    """The score under Restore minus the mean control, toward pre."""


class Plan2(Plan):
    claims: Claims2 = Claims2()
    swap: Swap = Swap()
    account: Account = Account()
    names: Names = Names()
    restore: Restore = Restore()
    sensitivity: Sensitivity = Sensitivity()
    smoke: Smoke | None = unset()

    @model_validator(mode="after")
    def _smoke_has_models(self) -> Self:
        if self.smoke and not self.checkpoints:
            raise ValueError("[smoke] needs [checkpoints] to run")
        return self


def schema_for(given: dict[str, Any]) -> type[Plan]:
    """Method 1's plans have none of these keys, so that their seals stay as they are."""
    return Plan2 if given.get("method") == 2 else Plan
