"""The `[samples]` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from meshwright.config.section import Count, NonNegative, Positive, Section

MAX_PROMPTS = 1000


class Sampling(Section):
    """How text is generated."""

    max_tokens: Annotated[Positive, Field(le=2**16)] = 100
    """The most tokens to write after a prompt."""
    temperature: NonNegative = 0
    """0 always takes the likeliest token."""
    top_k: Count = 50
    """Above a temperature of 0, choose among this many tokens; 0 for all."""
    chat: bool | None = None
    """Make a prompt a user's turn. Default: if there is a chat template, and `data.chat` is on."""


class SamplesConfig(Sampling):
    """Text that the model writes at each evaluation. Without this section it writes none."""

    prompts: Annotated[list[str], Field(min_length=1, max_length=MAX_PROMPTS)] | None = None
    """The texts to continue or answer."""
    file: str | None = Field(None, min_length=1)
    """In place of `prompts`: a text file with one on each line, or rows with a `prompt` or `question`."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.prompts is None) == (self.file is None):
            raise ValueError("give either prompts or file")
        if not self.temperature and self.model_dump(include={"top_k"}, exclude_defaults=True):
            raise ValueError("top_k would have no effect at a temperature of 0")
        return self
