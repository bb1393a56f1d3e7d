"""The base of every record that is read from a config or a file."""

from pydantic import BaseModel, ConfigDict


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys, and reads a class named `2` as "2"."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)
