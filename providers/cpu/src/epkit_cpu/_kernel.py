"""How a native kernel is described: the class `Kernel`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self, TypeAlias, dataclass_transform

from epkit.sdk import CompileError, Node, Value
from epkit_toolkit import operands

Variadic: TypeAlias = Sequence[Value | None]
"""The type of a last operand that stands for any number of inputs."""

# Hints that many operators had in the first opsets. They never changed a result.
_RETIRED_ATTRIBUTES = ("broadcast", "consumed_inputs")

BY_NAME: dict[str, type[Kernel]] = {}
"""Every subclass of `Kernel`. One that has subclasses is no kernel, but what a family shares."""


@dataclass_transform(eq_default=False)
class Kernel:
    """A native kernel, with the operands and attributes of one call.

    Each kernel has a subclass of the same name, which is written and type-checked like a dataclass.
    Its operands come first, in the kernel's order. Its attributes follow `_: KW_ONLY`:

        class Gather(Kernel):
            x: Value
            indices: Value
            _: KW_ONLY
            axis: int = 0

    The native kernel has no defaults of its own. It is given every attribute that is not `None`,
    and fails to construct if it reads one that is missing or leaves one unread.

    These are not real dataclasses, for two reasons. Operands are views of the list `inputs`, which
    the passes go through many times. And generating code for each class would delay every compile.

    Attributes:
        inputs: The operands by position. Optional ones at the end may be missing.
        ignores: Attributes of the ONNX operator that `from_node` leaves out, because they do not
            change the result or because later opsets made them inputs.
    """

    __slots__ = ("inputs",)

    inputs: list[Value | None]
    ignores: ClassVar[tuple[str, ...]] = ()

    _operand_names: ClassVar[tuple[str, ...]] = ()
    _variadic_position: ClassVar[int | None] = None
    _defaults: ClassVar[Mapping[str, Any]] = {}  # Of every attribute. `None` if it has none.

    def __init_subclass__(cls) -> None:
        if BY_NAME.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"the kernel {cls.__name__} is described twice")
        bases = [base for base in cls.__bases__ if issubclass(base, Kernel)]
        operand_names = [name for base in bases for name in base._operand_names]
        attribute_names = [name for base in bases for name in base._defaults]
        is_operand = True
        for name, annotation in inspect.get_annotations(cls, eval_str=True).items():
            if annotation is KW_ONLY:
                is_operand = False
            elif is_operand:
                position: int | slice = len(operand_names)
                if annotation == Variadic:
                    cls._variadic_position = len(operand_names)
                    position = slice(position, None)
                setattr(cls, name, _Operand(position))
                operand_names.append(name)
            else:
                attribute_names.append(name)
        cls._operand_names = tuple(operand_names)
        cls._defaults = {name: getattr(cls, name, None) for name in attribute_names}

    def __init__(self, *inputs: Any, **named: Any) -> None:
        if self._variadic_position is not None and len(inputs) > self._variadic_position:
            inputs = (*inputs[:-1], *inputs[-1])
        self.inputs = list(inputs)
        for name, value in named.items():
            if name not in self._defaults and name not in self._operand_names:
                raise TypeError(f"the kernel {self.name} has no attribute {name!r}")
            setattr(self, name, value)

    @classmethod
    def from_inputs(cls, inputs: Iterable[Value | None], /, **attributes: Any) -> Self:
        """For inputs that are already in the kernel's order. mypy cannot check this call."""
        kernel = cls(**attributes)
        kernel.inputs = list(inputs)
        return kernel

    @classmethod
    def from_node(cls, node: Node, inputs: Iterable[Value | None] | None = None) -> Self:
        """For a node whose attributes have the kernel's names for them.

        The inputs are by default the node's, as the newest opset has them. A kernel with an
        attribute `version` gets the version of the node's operator there.
        """
        kernel = cls.from_inputs(operands(node) if inputs is None else inputs)
        for name, value in node.attributes.items():
            if name.startswith("_"):  # An exporter's own note.
                continue
            if name in cls._defaults:
                setattr(kernel, name, value)
            elif name not in cls.ignores and name not in _RETIRED_ATTRIBUTES:
                cause = f"the kernel {kernel.name} has no attribute {name!r}"
                raise CompileError(cause, node=node.name)
        if "version" in cls._defaults:
            vars(kernel)["version"] = node.version
        return kernel

    @property
    def name(self) -> str:
        return type(self).__name__

    def attributes(self) -> dict[str, Any]:
        """What the native kernel is given: all that are not `None`, with defaults filled in."""
        merged = {**self._defaults, **vars(self)}
        return {name: value for name, value in merged.items() if value is not None}

    def copy(self) -> Self:
        twin = type(self)()
        twin.inputs = self.inputs.copy()
        vars(twin).update(vars(self))
        return twin


class _Operand:
    """Gives a name to one position of `Kernel.inputs`, or to all from one position on."""

    def __init__(self, position: int | slice) -> None:
        self._position = position

    def __get__(self, kernel: Kernel | None, owner: type[Kernel]) -> Any:
        if kernel is None:
            return self
        try:
            return kernel.inputs[self._position]
        except IndexError:
            return None

    def __set__(self, kernel: Kernel, value: Any) -> None:
        needed = self._position + 1 if isinstance(self._position, int) else self._position.start
        kernel.inputs += [None] * (needed - len(kernel.inputs))
        kernel.inputs[self._position] = value


class Unary(Kernel):
    x: Value


class Binary(Kernel):
    a: Value
    b: Value
