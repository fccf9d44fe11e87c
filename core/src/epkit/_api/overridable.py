"""Properties that step aside for an attribute of the same name."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    overridable = property
else:

    class overridable(property):
        """Subclasses written for onnxruntime know nothing of our names, and may assign to them."""

        def __set_name__(self, owner: type, name: str) -> None:
            self._name = name

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is not None and self._name in vars(instance):
                return vars(instance)[self._name]
            return super().__get__(instance, owner)

        def __set__(self, instance: object, value: object) -> None:
            vars(instance)[self._name] = value

        def __delete__(self, instance: object) -> None:
            vars(instance).pop(self._name, None)
