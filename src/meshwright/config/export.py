"""The `[export]` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from meshwright.config.section import Positive, Section

ExportDtype = Literal["float32", "bfloat16", "float16"]


class ExportConfig(Section):
    """A folder for Transformers or PEFT, written at the end of the run."""

    dir: str | None = Field(None, min_length=1)
    """A folder or URL to export to after the last step. Or export later, with `meshwright export`."""
    dtype: ExportDtype | None = None
    """The dtype of the exported weights. Default: the source's; float32 for an adapter or a new model."""
    checkpoint: Literal["last", "best"] | Positive = "last"
    """The step to export: `last`, the `best` of `checkpoint.keep_best`, or a number. That step is kept."""
    merge: bool = False
    """Add the adapters to the weights, and export a whole model."""

    @model_validator(mode="after")
    def _needs_dir(self) -> Self:
        if self.dir is None and (self.dtype or self.merge or self.checkpoint != "last"):
            raise ValueError("dtype, checkpoint and merge have no effect without export.dir")
        return self
