"""A network's ONNX graph with the encoding before it and the labels after it."""

import itertools
import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fusedmlp.data.encoding import DAYS, Category, Date, Number
from fusedmlp.data.table import listing
from fusedmlp.deployment.saved import Saved
from fusedmlp.errors import InputError

_ML = "ai.onnx.ml"


class _Graph:
    """Its own names start with a prefix that no column's does."""

    def __init__(self, taken: list[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.prefix, self._numbers = "_", itertools.count()
        while any(name.startswith(self.prefix) for name in taken):
            self.prefix += "_"

    def __call__(self, op: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """An input is a value's name, or a constant."""
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        self.nodes.append(helper.make_node(op, names, [name := name or self._name()], **attributes))
        return name

    def _constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values), self._name()))
        return self.constants[-1].name

    def _name(self) -> str:
        return f"{self.prefix}{next(self._numbers)}"


def with_raw_columns(network: onnx.ModelProto, saved: Saved) -> onnx.ModelProto:
    """It takes each column as [rows]. It gives each target's answers, then their probabilities."""
    names, targets = list(saved.encoder.names), saved.targets
    answers = [f"predicted {name}" if name in names else name for name in targets]
    chances = [f"P({name})" for name in targets] if saved.heads else []
    taken = [*names, *answers, *chances]
    if len(set(taken)) < len(taken):
        twice = sorted({name for name in taken if taken.count(name) > 1})
        raise InputError(f"--raw needs a name for each column, and {listing(twice)} names several")
    add, inputs, parts = _Graph(taken), [], []
    for feature in saved.encoder.features:
        kind = TensorProto.STRING if isinstance(feature, Category) else TensorProto.DOUBLE
        inputs.append(helper.make_tensor_value_info(feature.name, kind, ["rows"]))
        parts += _levels(add, feature) if isinstance(feature, Category) else _numbers(add, feature)
    x = add("Concat", *parts, axis=1)

    inner = onnx.compose.add_prefix(network, f"{add.prefix}network/").graph
    add("Cast", x, name=inner.input[0].name, to=inner.input[0].type.tensor_type.elem_type)
    add.nodes += inner.node
    # A runtime's Relu may turn NaN into 0. This keeps it for a row that `predict` would refuse.
    spoilt = add("MatMul", x, np.zeros((len(saved.encoder.input_names), 1)))
    y = add("Add", add("Cast", inner.output[0].name, to=TensorProto.DOUBLE), spoilt)

    outputs, shares = [], []
    for place, name in enumerate(answers):
        if not saved.heads:
            add("Gather", y, np.int64(place), name=name, axis=1)
            outputs.append(helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["rows"]))
            continue
        labels, own = saved.heads[place]
        labels = labels.astype(np.float64) if labels.dtype == object else labels  # past int64
        logits = add("Gather", y, np.arange(own.start, own.stop, dtype=np.int64), axis=1)
        logits = add("Cast", logits, to=TensorProto.FLOAT)
        add("Gather", labels, add("ArgMax", logits, axis=1, keepdims=0), name=name)
        outputs.append(helper.make_tensor_value_info(name, add.constants[-1].data_type, ["rows"]))
        name = add("Softmax", logits, name=chances[place], axis=1)
        shares.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", len(labels)]))

    constants = [*add.constants, *inner.initializer]
    graph = helper.make_graph(add.nodes, "raw rows", inputs, outputs + shares, constants)
    ml = [helper.make_opsetid(_ML, 2)] if any(node.domain == _ML for node in add.nodes) else []
    model = helper.make_model(graph, opset_imports=[*network.opset_import, *ml])
    model.metadata_props.extend(network.metadata_props)
    return model


def _column(add: _Graph, values: str) -> str:
    return add("Reshape", values, np.array([-1, 1], dtype=np.int64))


def _levels(add: _Graph, feature: Category) -> list[str]:
    keys = list(dict.fromkeys([*feature.levels, ""]))  # a gap finds a level such as NA
    places = add(
        "LabelEncoder",
        feature.name,
        domain=_ML,
        keys_strings=keys,
        values_int64s=list(map(feature.place, keys)),
        default_int64=-1,
    )
    chosen = add("Equal", _column(add, places), np.arange(len(feature.levels), dtype=np.int64))
    return [add("Cast", chosen, to=TensorProto.DOUBLE)]


def _numbers(add: _Graph, feature: Number) -> list[str]:
    """ONNX Runtime 1.17 has neither IsNaN nor Cos in float64."""
    values = _column(add, feature.name)
    if isinstance(feature, Date):
        values = add("Div", values, 86_400.0)
    present = add("Equal", values, values)
    if feature.fill is not None:
        values = add("Where", present, values, float(feature.fill))
    parts = [values]
    if isinstance(feature, Date):
        parts = [add("Div", add("Sub", values, float(feature.low or 0)), DAYS["year"])]
        for cycle in feature.cycles:
            angle = add("Div", add("Mul", values, math.tau), float(DAYS[cycle]))
            parts.append(add("Sin", add("Add", angle, [0, math.pi / 2])))
    if feature.flags_gaps:
        parts.append(add("Cast", add("Not", present), to=TensorProto.DOUBLE))
    return parts
