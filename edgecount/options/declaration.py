"""Declaration of an option, from which its flag, its YAML key and its Python keyword are all derived.

This package imports pydantic only when it validates, so that `--help` starts quickly.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, get_origin

from edgecount import utils

OptionsT = TypeVar("OptionsT", bound="Options")
ResultT = TypeVar("ResultT")

REQUIRED: Any = Parameter.empty


class OptionSpec(NamedTuple):
    name: str
    annotation: Any
    default: Any  # or REQUIRED
    metavar: str | None
    help: str
    is_argument: bool  # positional on the command line
    envvar: str | None
    constraints: Mapping[str, Any]


def option(
    default: Any, metavar: str, help: str, *, is_argument: bool = False, envvar: str | None = None, **constraints: Any
) -> Any:
    """Declare a field of an `Options` class. `constraints` are keywords of `pydantic.Field`, such as `gt=0`."""
    return OptionSpec("", None, default, metavar or None, help, is_argument, envvar, constraints)


def flag(default: bool, help: str) -> Any:
    """Declare a boolean field of an `Options` class."""
    return option(default, "", help)


class Options:
    """The validated, immutable options of one command. It is no dataclass, because those would slow every start-up."""

    command: ClassVar[str]
    positional_names: ClassVar[Sequence[str]]  # of the Python function
    python_only_names: ClassVar[tuple[str, ...]] = ()  # these have no flag and no YAML key
    _specs: ClassVar[dict[str, OptionSpec]] = {}

    explicit_names: frozenset[str] = frozenset()  # the options that the caller gave, even at their default values

    def __init_subclass__(cls, command: str = "", positional_names: Sequence[str] = ()) -> None:
        """Collect the fields that `option` declares, and replace each with its default."""
        cls.command = command
        cls.positional_names = positional_names
        cls._specs = dict(cls._specs)
        for name, annotation in inspect.get_annotations(cls).items():
            if isinstance(spec := vars(cls).get(name), OptionSpec):
                cls._specs[name] = spec._replace(name=name, annotation=annotation)
                setattr(cls, name, spec.default)

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)  # the defaults are class attributes
        self._check_conflicts()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"options are immutable; use replace({name}=...)")

    def _check_conflicts(self) -> None:
        """Raise InputError for options that conflict."""

    def replace(self: OptionsT, **changes: Any) -> OptionsT:
        """Return a copy with `changes`, which are not validated."""
        return type(self)(**vars(self) | changes)

    @classmethod
    def list_specs(cls) -> list[OptionSpec]:
        """Return the declarations, with the required options first."""
        return sorted(cls._specs.values(), key=lambda spec: spec.default is not REQUIRED)


def parse_options(options_class: type[OptionsT], **values: Any) -> OptionsT:
    """Validate and convert `values`. None means that an option is omitted, and a list option takes a single value too.

    Raises:
        InputError: An option is unknown, missing or invalid.
    """
    values = {name: value for name, value in values.items() if value is not None}
    for spec in options_class.list_specs():
        if get_origin(spec.annotation) is list and not isinstance(values.get(spec.name, []), list | tuple):
            values[spec.name] = [values[spec.name]]
    validated = utils.validate_settings(_build_validator(options_class), values, options_class.command)
    return options_class(**dict(validated), explicit_names=frozenset(values))


def accept_options(options_class: type[Options]) -> Callable[[Callable[..., ResultT]], Callable[..., ResultT]]:
    """Make `function(options, *, ...)` public: each option becomes a parameter, documented under `Args:`."""

    def decorate(function: Callable[..., ResultT]) -> Callable[..., ResultT]:
        signature = inspect.signature(function)
        other_parameters = dict(list(signature.parameters.items())[1:])
        positional_names = options_class.positional_names

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> ResultT:
            if len(arguments) > len(positional_names) or keywords.keys() & positional_names[: len(arguments)]:
                public_signature.bind(*arguments, **keywords)  # raises the usual TypeError
            keywords.update(zip(positional_names, arguments, strict=False))
            others = {name: keywords.pop(name) for name in other_parameters if name in keywords}
            return function(parse_options(options_class, **keywords), **others)

        specs_by_name = {spec.name: spec for spec in options_class.list_specs()}
        specs = [specs_by_name[name] for name in dict.fromkeys([*positional_names, *specs_by_name])]
        parameters = []
        for spec in specs:
            kind = Parameter.POSITIONAL_OR_KEYWORD if spec.name in positional_names else Parameter.KEYWORD_ONLY
            parameters.append(Parameter(spec.name, kind, default=spec.default, annotation=spec.annotation))
        public_signature = signature.replace(parameters=[*parameters, *other_parameters.values()])
        call.__signature__ = public_signature  # type: ignore[attr-defined]
        call.__doc__ = _insert_arguments(inspect.getdoc(function) or "", specs)
        return call

    return decorate


def _insert_arguments(docstring: str, specs: list[OptionSpec]) -> str:
    """Return `docstring` with `specs` at the start of its `Args:` section, which is created if there is none."""
    lines = "".join(f"    {spec.name}: {spec.help}\n" for spec in specs)
    if "Args:\n" in docstring:
        return docstring.replace("Args:\n", f"Args:\n{lines}", 1)
    description, separator, sections = docstring.partition("Returns:" if "Returns:" in docstring else "Raises:")
    return f"{description.rstrip()}\n\nArgs:\n{lines}\n{separator}{sections}"


def _build_validator(options_class: type[Options]) -> Any:
    from pydantic import BeforeValidator, Field, create_model

    timestamp: Any = Annotated[datetime, BeforeValidator(_require_time_of_day)]
    annotations: dict[Any, Any] = {list[datetime]: list[timestamp], datetime | None: timestamp | None}
    annotations[str] = Annotated[str, BeforeValidator(str)]  # `source` may be a path or a camera number
    definitions: dict[str, Any] = {}
    for spec in options_class.list_specs():
        default = ... if spec.default is REQUIRED else spec.default
        definitions[spec.name] = annotations.get(spec.annotation, spec.annotation), Field(default, **spec.constraints)
    return create_model(options_class.__name__, __base__=utils.StrictModel, **definitions)


def _require_time_of_day(value: object) -> object:
    if not isinstance(value, datetime) and ":" not in str(value):
        raise ValueError("expected a date and time, such as 2026-01-15T10:30:00Z")
    return value
