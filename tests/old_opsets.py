"""onnx's node cases, rewritten for each earlier version of their operator that can express them."""

import collections

import numpy as np
import onnx
from cpu_testing import node_model

from epkit_tools.conformance import cases

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
# What an input was called while it was an attribute.
_OLD_NAMES = {"K": "k", "constant_value": "value"}


def old_models(per_version):
    """A name, a model and its feeds, for at most `per_version` cases of each operator's version."""
    schemas = collections.defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and not schema.deprecated and not schema.name.startswith(_RANDOM):
            schemas[schema.name].append(schema)
    counts = collections.Counter()
    for case in cases(suites=["node"]):
        versions = sorted(schemas[case.operator], key=lambda schema: schema.since_version)
        wanted = [schema for schema in versions[:-1] if counts[_name(schema)] < per_version]
        if not wanted:
            continue
        node, *others = onnx.ModelProto.FromString(case.model).graph.node
        feeds = case.examples[0].feeds
        if others or not all(isinstance(each, np.ndarray) for each in feeds.values()):
            continue
        for schema in wanted:
            if rewritten := _rewritten(node, feeds, versions[-1], schema):
                counts[_name(schema)] += 1
                yield f"{_name(schema)} {case.name}", *rewritten


def _name(schema):
    return f"{schema.name}-{schema.since_version}"


def _rewritten(node, feeds, newest, old):
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    inputs = []
    for index, name in enumerate(node.input):
        formal = newest.inputs[min(index, len(newest.inputs) - 1)].name
        formal = _OLD_NAMES.get(formal, formal)
        if formal not in old.attributes:
            inputs.append(feeds.get(name))
        elif name and feeds[name].size:
            is_list = old.attributes[formal].type.name.endswith("S")
            attributes[formal] = feeds[name].ravel().tolist() if is_list else feeds[name].item()
    is_new = attributes.get("reduction") == b"mean" and old.name.startswith("Scatter")
    if is_new or not attributes.keys() <= old.attributes.keys():
        return None
    outputs, opset = len(node.output), old.since_version
    model, feeds = node_model(old.name, *inputs, outputs=outputs, opset=opset, **attributes)
    try:
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = model.ir_version, {"": opset}
        onnx.checker.check_node(model.graph.node[0], context)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    return model, feeds
