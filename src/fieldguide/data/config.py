"""The `data` section of the config."""

from typing import Literal

from pydantic import Field

from fieldguide.validation import StrictModel

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
Resize = Literal["squash", "pad", "crop"]


class ColumnsConfig(StrictModel):
    """The names of a label file's columns. One that is None is recognized by its usual names."""

    file: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None


class DataConfig(StrictModel):
    """The source, the input shape and the split of a data set."""

    path: str | None = None
    name: str | None = None
    columns: ColumnsConfig = ColumnsConfig()
    group_by: str = "auto"
    """`auto`, `none`, `directory`, or a regular expression that is searched for in each path."""
    classes: tuple[str, ...] | None = None
    display_names: dict[str, str] = Field(default_factory=dict)

    size: int = Field(default=64, ge=4, le=2048)
    channels: Literal[1, 3] = 3
    resize: Resize = "squash"
    background: int = Field(default=255, ge=0, le=255)

    val_fraction: float = Field(default=0.15, ge=0, lt=1)
    test_fraction: float = Field(default=0.15, ge=0, lt=1)
    test_share_of_val: float = Field(default=0.5, ge=0, le=1)
    split_seed: int = Field(default=0, ge=0)
    folds: int | None = Field(default=None, ge=2)
    fold: int | None = Field(default=None, ge=0)

    batch_size: int = Field(default=32, ge=1)
