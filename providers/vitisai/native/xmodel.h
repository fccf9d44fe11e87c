// Reading and writing xmodels. The Python side of these records is in _xmodel.py.
#pragma once

#include <set>
#include <stdexcept>
#include <xir/graph/graph.hpp>

#include "attributes.h"

namespace epkit::vitisai {

inline void add_op(xir::Graph& graph, py::handle record) {
  ByName<std::vector<xir::Op*>> inputs;
  for (const auto& [argument, names] : record.attr("inputs").cast<py::dict>()) {
    for (const auto& name : names) {
      xir::Op* source = graph.get_op(name.cast<std::string>());
      if (!source) throw std::invalid_argument("an op comes before one of its inputs");
      inputs[argument.cast<std::string>()].push_back(source);
    }
  }
  const auto name = record.attr("name").cast<std::string>();
  const auto type = record.attr("type").cast<std::string>();
  xir::Op* op = graph.add_op(name, type, to_attributes(record.attr("attributes")), inputs);
  if (op->get_output_tensor()->get_shape() != record.attr("shape").cast<std::vector<int>>()) {
    throw std::invalid_argument("XIR infers another shape for " + op->to_string() + ": " +
                                op->get_output_tensor()->to_string());
  }
  op->get_output_tensor()->set_attrs(to_attributes(record.attr("tensor_attributes")));
}

inline void add_subgraph(xir::Graph& graph, py::handle record) {
  std::set<xir::Subgraph*> leaves;
  for (const auto& op : record.attr("ops")) {
    leaves.insert(graph.get_leaf_subgraph(graph.get_op(op.attr("name").cast<std::string>())));
  }
  xir::Subgraph* child =
      leaves.size() == 1 ? *leaves.begin() : graph.get_root_subgraph()->merge_children(leaves);
  child->set_name(record.attr("name").cast<std::string>());
  child->set_attrs(to_attributes(record.attr("attributes")));
}

inline py::bytes write_xmodel(const std::string& name, const py::list& ops,
                              const py::list& subgraphs) {
  const auto graph = xir::Graph::create(name);
  for (const auto& op : ops) {
    add_op(*graph, op);
  }
  if (!subgraphs.empty()) graph->get_root_subgraph()->create_children();
  for (const auto& subgraph : subgraphs) {
    add_subgraph(*graph, subgraph);
  }
  std::string data;
  graph->serialize_to_string(&data);
  return data;
}

inline py::dict describe(const xir::Op& op) {
  using namespace py::literals;
  py::dict inputs;
  for (const auto& [argument, sources] : op.get_input_ops()) {
    py::list names;
    for (const xir::Op* source : sources) {
      names.append(source->get_name());
    }
    inputs[argument.c_str()] = names;
  }
  const xir::Tensor& tensor = *op.get_output_tensor();
  return py::dict("name"_a = op.get_name(), "type"_a = op.get_type(), "inputs"_a = inputs,
                  "shape"_a = py::tuple(py::cast(tensor.get_shape())),
                  "attributes"_a = from_attributes(op.get_attrs()),
                  "tensor_attributes"_a = from_attributes(tensor.get_attrs()));
}

class Model {
 public:
  // Aborts the process if the data is damaged.
  explicit Model(const std::string& data) : graph_(xir::Graph::deserialize_from_string(data)) {}

  const xir::Graph& graph() const { return *graph_; }

  // The root's children, in an order in which they can run.
  std::vector<const xir::Subgraph*> children() const {
    const xir::Subgraph* root = graph().get_root_subgraph();
    if (root->is_leaf()) return {};
    return root->children_topological_sort();
  }

  py::list ops() const {
    py::list records;
    for (const xir::Op* op : graph().topological_sort()) {
      records.append(describe(*op));
    }
    return records;
  }

  py::list subgraphs() const {
    py::list records;
    for (const xir::Subgraph* child : children()) {
      py::list names;
      for (const xir::Op* op : child->topological_sort()) {
        names.append(op->get_name());
      }
      records.append(py::make_tuple(child->get_name(), names, from_attributes(child->get_attrs())));
    }
    return records;
  }

 private:
  std::unique_ptr<xir::Graph> graph_;
};

}  // namespace epkit::vitisai
