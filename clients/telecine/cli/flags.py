"""Turns the option models in a command's signature into typer options, and back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_origin

import typer

from telecine.options import Flag, Flags, declared


class _Option:
    """One field of a model, as a parameter that typer understands."""

    def __init__(self, model: type, name: str, kind: Any, flag: Flag, group: Flags) -> None:
        self._flag = f"--{group.prefix}{flag.name or name.replace('_', '-')}"
        self._parse = flag.parse
        settings = flag.settings | {"rich_help_panel": flag.heading or group.heading}
        if group.check_only is not None and name not in group.check_only:
            settings |= {"min": None, "max": None}
        if flag.given_as:
            kind, default = flag.given_as | None, None
        elif get_origin(kind) is Sequence:
            kind, default = list[str] | None, None
        else:
            default = getattr(model, name)
        # Given no name, typer adds a --no- form. Only a switch with three states needs one.
        names = [self._flag] if kind is bool else []
        self._name = self._flag.removeprefix("--").replace("-", "_")
        annotation = Annotated[kind, typer.Option(*names, **settings)]
        self.parameters = [
            Parameter(self._name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        ]

    def read(self, given: Mapping[str, Any]) -> Any:
        """Returns None for an option that was left out and has no plain default."""
        value = given[self._name]
        if value is not None and self._parse:
            return self._parse(self._flag, value)
        return tuple(value) if isinstance(value, list) else value


class _Model:
    """A model of options, as the parameters of all its fields."""

    def __init__(self, model: type, group: Flags) -> None:
        self._model = model
        self._fields: dict[str, _Option | _Model] = {}
        for name, kind, annotation in declared(model):
            if name in group.omit:
                continue
            if isinstance(annotation, Flags):
                heading = annotation.heading or group.heading
                self._fields[name] = _Model(kind, replace(annotation, heading=heading))
            else:
                self._fields[name] = _Option(model, name, kind, annotation, group)
        self.parameters: list[Parameter] = [
            parameter for each in self._fields.values() for parameter in each.parameters
        ]

    def read(self, given: Mapping[str, Any]) -> Any:
        values = {name: each.read(given) for name, each in self._fields.items()}
        return self._model(**{name: value for name, value in values.items() if value is not None})


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a flag for each field of its `Annotated[Model, Flags()]` parameters."""
    plain, models, parameters = [], {}, []
    for name, parameter in signature(command).parameters.items():
        match get_args(parameter.annotation):
            case (model, Flags() as group):
                models[name] = _Model(model, group)
                parameters += models[name].parameters
            case _:
                plain.append(name)
                parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    def call(**given: Any) -> None:
        options = {name: model.read(given) for name, model in models.items()}
        command(**{name: given[name] for name in plain}, **options)

    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
