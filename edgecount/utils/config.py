"""Validation of settings into typed objects."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from edgecount.utils.errors import InputError


class StrictModel(BaseModel):
    """Base class of immutable settings that reject unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


SettingsT = TypeVar("SettingsT", bound=StrictModel)


def validate_settings(settings_class: type[SettingsT], values: Mapping[str, Any], source: object) -> SettingsT:
    """Validate `values` into an instance of `settings_class`.

    Args:
        source: The file or command that supplied the values. It prefixes the error message.

    Raises:
        InputError: One line about the first invalid value. An unknown key takes precedence, and gets a suggestion.
    """
    try:
        return settings_class.model_validate(values)
    except ValidationError as validation_error:
        error = min(validation_error.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        if error["type"] == "extra_forbidden":
            schema = settings_class.model_json_schema()
            keys = [key for model in (schema, *schema.get("$defs", {}).values()) for key in model.get("properties", ())]
            suggestions = get_close_matches(str(error["loc"][-1]).lower(), keys, n=1)
            hint = f"; did you mean {suggestions[0]}?" if suggestions else ""
            raise InputError(f"{source}: unknown setting {key}{hint}") from None
        if error["type"] == "missing":
            raise InputError(f"{source}: {key} is required") from None
        value = f" = {error['input']}" if isinstance(error["input"], str | int | float) else ""
        reason = error["msg"].removeprefix("Value error, ")
        raise InputError(f"{source}: {key}{value}: {reason}" if key else f"{source}: {reason}") from None
