"""What the ONNX specification says about an operator, gathered once per operator and version."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.defs import OpSchema

from epkit_graph.errors import InvalidModel
from epkit_graph.ir.protos import PLAIN_READERS
from epkit_graph.ir.types import DataType, OptionalType, SequenceType, TensorType, ValueType
from epkit_graph.ops.unofficial_schemas import check_crop, unofficial_schema
from epkit_graph.support.frozen import frozen

_TENSOR_TYPES = {str(TensorType(dtype)): TensorType(dtype) for dtype in DataType}

# The specification gives these a meaning for 0 and 1 only. Runtimes, and onnx's own inference and
# evaluator, each read any other value in their own way.
_FLAGS = frozenset(
    {
        "align_corners",
        "allowzero",
        "antialias",
        "ceil_mode",
        "count_include_pad",
        "exclude_outside",
        "interleaved",
        "inverse",
        "keepdims",
        "largest",
        "layout",
        "new_axis",
        "noop_with_empty_axes",
        "onesided",
        "periodic",
        "saturate",
        "sorted",
        "training_mode",
    }
)


@frozen(slots=True)
class Parameter:
    """A formal input or output. Those with the same `variable` have the same type."""

    name: str
    optional: bool
    variable: str | None
    types: frozenset[str]


@frozen(slots=True, eq=False)
class Operator:
    """One version of an operator.

    Attributes:
        is_official: Whether onnx defines it. The others have the version of the model's opset.
    """

    schema: OpSchema
    name: str
    version: int
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    input_counts: range
    output_counts: range
    attribute_kinds: Mapping[str, int]
    required_attributes: tuple[str, ...]
    defaults: Mapping[str, Any]
    is_official: bool

    def __str__(self) -> str:
        return f"{self.name}-{self.version}"

    def ignores(self, attribute: str) -> bool:
        """Whether it is an exporter's private note, or unknown to an unofficial operator.

        onnxruntime ignores both too.
        """
        is_unchecked = not self.is_official and attribute not in self.attribute_kinds
        return is_unchecked or attribute.startswith("_")

    def check_arity(self, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        """In both sequences, an omitted input or output is a false value."""
        for role, given, counts in (
            ("input", inputs, self.input_counts),
            ("output", outputs, self.output_counts),
        ):
            if len(given) not in counts:
                raise InvalidModel(f"{self} takes {_amount(counts, role)}, not {len(given)}")
        if not all(inputs):
            for index, value in enumerate(inputs):
                parameter = _at(self.inputs, index)
                if not value and not parameter.optional:
                    raise InvalidModel(f"{self} needs its input {parameter.name!r}")

    def check_attributes(self, given: Mapping[str, Any], outputs: Sequence[object]) -> None:
        for name in self.required_attributes:
            if name not in given:
                raise InvalidModel(f"{self} needs the attribute {name!r}")
        for name, value in given.items():
            if name in _FLAGS and isinstance(value, int) and value not in (0, 1):
                raise InvalidModel(f"the attribute {name!r} of {self} must be 0 or 1, not {value}")
        if self.name == "Crop":
            check_crop(given)
        can_train = "training_mode" in self.attribute_kinds
        if can_train and not given.get("training_mode") and any(outputs[1:]):
            raise InvalidModel(f"{self} has more than one output only with training_mode=1")

    def check_types(self, inputs: Sequence[ValueType | None]) -> None:
        bound: dict[str, str] = {}
        for index, value_type in enumerate(inputs):
            if not _is_comparable(value_type):
                continue
            parameter, given = _at(self.inputs, index), str(value_type)
            if given not in parameter.types:
                raise InvalidModel(f"{self} does not take {given} as its input {parameter.name!r}")
            if parameter.variable and bound.setdefault(parameter.variable, given) != given:
                raise InvalidModel(
                    f"{self} needs inputs of one type, not {bound[parameter.variable]} and {given}"
                )

    def implied_type(self, index: int, inputs: Sequence[ValueType | None]) -> ValueType | None:
        """The type of an output, where the type constraints alone settle it."""
        return self._implied(_at(self.outputs, index), inputs)

    def implied_input_type(
        self, index: int, inputs: Sequence[ValueType | None]
    ) -> ValueType | None:
        """The same for an input."""
        return self._implied(_at(self.inputs, index), inputs)

    def _implied(self, formal: Parameter, inputs: Sequence[ValueType | None]) -> ValueType | None:
        if len(formal.types) == 1:
            return _TENSOR_TYPES.get(next(iter(formal.types)))
        for position, value_type in enumerate(inputs):
            shared = formal.variable and _at(self.inputs, position).variable == formal.variable
            if shared and value_type is not None:
                return value_type
        return None


@functools.lru_cache(maxsize=4096)
def find_operator(domain: str, op_type: str, opset: int) -> Operator | None:
    """The operator as of `opset`, or `None` if there is no schema for it."""
    try:
        version = onnx.defs.get_schema(op_type, min(opset, 2**31 - 1), domain).since_version
    except onnx.defs.SchemaError:
        schema = unofficial_schema(domain, op_type, opset)
        return None if schema is None else _describe(schema, opset, is_official=False)
    return _official(domain, op_type, version)


def newest_opset(domain: str) -> int | None:
    versions = onnx.defs.C.schema_version_map().get(domain)
    return versions[1] if versions else None


@functools.cache
def _official(domain: str, op_type: str, version: int) -> Operator:
    return _describe(onnx.defs.get_schema(op_type, version, domain), version, is_official=True)


def _describe(schema: OpSchema, version: int, *, is_official: bool) -> Operator:
    attributes = schema.attributes
    defaults = {name: attribute.default_value for name, attribute in attributes.items()}
    return Operator(
        schema=schema,
        name=schema.name,
        version=version,
        inputs=tuple(map(_parameter, schema.inputs)),
        outputs=tuple(map(_parameter, schema.outputs)),
        input_counts=range(schema.min_input, schema.max_input + 1),
        output_counts=range(schema.min_output, schema.max_output + 1),
        attribute_kinds={name: _kind(attribute) for name, attribute in attributes.items()},
        required_attributes=tuple(name for name in attributes if attributes[name].required),
        defaults={
            name: PLAIN_READERS[default.type](default)
            for name, default in sorted(defaults.items())
            if default.type in PLAIN_READERS
        },
        is_official=is_official,
    )


def _kind(attribute: OpSchema.Attribute) -> int:
    return int(attribute.type)  # type: ignore[call-overload, no-any-return]


def _parameter(formal: OpSchema.FormalParameter) -> Parameter:
    return Parameter(
        name=formal.name,
        optional=formal.option == OpSchema.FormalParameterOption.Optional,
        variable=formal.type_str if formal.is_homogeneous else None,
        types=frozenset(formal.types),
    )


def _at(parameters: tuple[Parameter, ...], index: int) -> Parameter:
    return parameters[min(index, len(parameters) - 1)]  # The last one may be variadic.


def _is_comparable(value_type: ValueType | None) -> bool:
    """Whether the type is fully known, and spelt as the schemas spell it. Maps are not."""
    while isinstance(value_type, SequenceType | OptionalType):
        value_type = value_type.element
    return isinstance(value_type, TensorType)


def _amount(counts: range, noun: str) -> str:
    least, most = counts[0], counts[-1]
    if most >= 2**31 - 1:
        return f"{least} or more {noun}s"
    if least < most:
        return f"{least} to {most} {noun}s"
    return f"{least} {noun}{'' if least == 1 else 's'}"
