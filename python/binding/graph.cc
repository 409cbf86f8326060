// Graphs, nodes and values.
#include <functional>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "python/binding/binding.h"
#include "tools/text.h"

namespace ortopt::python {
namespace {

using GraphRef = Ref<Graph>;
using NodeRef = Ref<Node>;
using ValueRef = Ref<Value>;
using MaybeValue = std::optional<ValueRef>;

constexpr const char* kEditError = "EditError";

template <typename T>
std::optional<Ref<T>> Maybe(const StatePtr& state, T* part) {
  return part ? std::optional(Ref<T>{state, part}) : std::nullopt;
}

std::vector<MaybeValue> List(const StatePtr& state, std::span<Value* const> values) {
  std::vector<MaybeValue> list;
  for (Value* value : values) list.push_back(Maybe(state, value));
  return list;
}

// A value that is to be joined to the model of `state`.
Value* Argument(const StatePtr& state, const MaybeValue& value) {
  if (!value) return nullptr;
  if (&value->state->Get() != &state->Get()) Raise(kEditError, "the value belongs to another model");
  return &value->Get();
}

nb::object ToPython(const StatePtr& state, const AttributeValue& attribute) {
  const auto one = [&]<typename T>(const T& value) -> nb::object {
    if constexpr (std::is_arithmetic_v<T>) return nb::cast(value);
    if constexpr (std::is_same_v<T, std::string>) return Text(value);
    if constexpr (std::is_same_v<T, TensorPtr>) return ToArray(value);
    if constexpr (std::is_same_v<T, Graph*>) return nb::cast(GraphRef{state, value});
    return nb::none();
  };
  const auto one_or_many = [&]<typename T>(const T& value) -> nb::object {
    if constexpr (std::ranges::range<T> && !std::is_same_v<T, std::string>) {
      nb::list list;
      for (const auto& element : value) list.append(one(element));
      return list;
    }
    return one(value);
  };
  return std::visit(one_or_many, attribute);
}

Attribute FromPython(const std::string& name, nb::handle given) {
  const nb::object value = nb::module_::import_("ortopt._arrays").attr("as_attribute")(given);
  if (value.is_none()) return {name};
  if (nb::isinstance<TensorRef>(value)) return {name, nb::cast<TensorRef>(value).tensor};
  if (nb::isinstance<nb::float_>(value)) return {name, static_cast<float>(nb::cast<double>(value))};
  if (int64_t number = 0; nb::try_cast(value, number, /*convert=*/false)) return {name, number};
  if (std::string text; nb::try_cast(value, text)) return {name, text};
  if (Ints numbers; nb::try_cast(value, numbers, /*convert=*/false)) return {name, numbers};
  if (std::vector<std::string> texts; nb::try_cast(value, texts)) return {name, texts};
  if (std::vector<float> numbers; nb::try_cast(value, numbers)) return {name, numbers};
  Raise(kEditError, absl::StrCat("the attribute '", name, "' must be a number, a string, a list of those or an array"));
}

nb::dict AttributesOf(const NodeRef& self) {
  const Attributes attributes = self.Get().attributes();
  nb::dict dict;
  for (const Attribute& attribute : attributes) dict[Text(attribute.name)] = ToPython(self.state, attribute.value);
  return dict;
}

nb::object AttributeOf(const NodeRef& self, std::string_view name) {
  const AttributeValue* found = self.Get().FindAttribute(name);
  return ToPython(self.state, found ? AttributeValue(*found) : AttributeValue());
}

std::optional<std::vector<std::variant<int64_t, std::string>>> ShapeOf(const ValueRef& self) {
  const std::optional<Shape>& shape = self.Get().shape();
  if (!shape) return std::nullopt;
  std::vector<std::variant<int64_t, std::string>> sizes;
  for (const Dim dim : *shape) {
    if (const std::optional<int64_t> size = dim.constant()) {
      sizes.emplace_back(*size);
    } else {
      sizes.emplace_back(Printable(dim.ToString()));
    }
  }
  return sizes;
}

std::vector<NodeRef> ReadersOf(const ValueRef& self) {
  std::vector<NodeRef> readers;
  for (const Use& use : self.Get().uses()) {
    if (!use.node->is_sink()) readers.push_back({self.state, use.node});
  }
  return readers;
}

std::vector<NodeRef> NodesOf(const GraphRef& self, std::optional<std::string_view> op, bool recursive) {
  std::vector<NodeRef> nodes;
  const auto add = [&](Node& node) {
    if (!op || node.Is(*op) || (!node.op().signature && node.op().name == *op)) nodes.push_back({self.state, &node});
  };
  if (recursive) {
    ForEachNode(self.Get(), add);
  } else {
    for (Node& node : self.Get().nodes()) add(node);
  }
  return nodes;
}

nb::dict OutputsOf(const GraphRef& self) {
  const std::vector<MaybeValue> values = List(self.state, self.Get().outputs());
  const std::vector<OutputPort> ports = self.Get().output_ports;
  nb::dict outputs;
  for (size_t slot = 0; slot < ports.size(); ++slot) outputs[Text(ports[slot].name)] = values[slot];
  return outputs;
}

NodeRef AddNode(const GraphRef& self, const std::string& op, const std::vector<MaybeValue>& inputs,
                const std::optional<std::map<std::string, nb::object>>& attributes, int outputs) {
  NewNode spec{.op = op, .num_outputs = outputs};
  for (const auto& [name, value] : attributes.value_or(std::map<std::string, nb::object>())) {
    if (!value.is_none()) spec.attributes.push_back(FromPython(name, value));
  }
  for (const MaybeValue& input : inputs) spec.inputs.push_back(Argument(self.state, input));
  return {self.state, Check(kEditError, InsertNode(self.Get(), std::move(spec)))};
}

std::string Describe(const Graph& graph) { return absl::StrCat("graph '", graph.name, "'"); }
std::string Describe(const Node& node) { return node.Describe(); }
std::string Describe(const Value& value) { return absl::StrCat("value '", value.name, "': ", ToString(value.facts())); }

template <typename T>
bool IsStale(const Ref<T>& self) {
  const ModelState& state = *self.state;
  return !state.model || state.busy || state.spoiled || !IsLive(*self.part);
}

template <typename T>
nb::class_<Ref<T>> BindPart(nb::module_& module, const char* name) {
  return nb::class_<Ref<T>>(module, name)
      .def_prop_ro("name", [](const Ref<T>& self) { return Text(self.Get().name); })
      .def_prop_ro("stale", IsStale<T>)
      .def(
          "__eq__", [](const Ref<T>& a, const Ref<T>& b) { return a.state == b.state && a.part == b.part; },
          nb::is_operator())
      .def("__hash__", [](const Ref<T>& self) { return std::hash<T*>()(self.part); })
      .def("__repr__", [](const Ref<T>& self) {
        return absl::StrCat("<", IsStale(self) ? "stale" : Printable(Describe(*self.part)), ">");
      });
}

void BindValue(nb::module_& module) {
  BindPart<Value>(module, "Value")
      .def_prop_ro("dtype",
                   [](const ValueRef& self) {
                     const DType dtype = self.Get().dtype();
                     return dtype == DType::kUnknown ? std::nullopt : std::optional(Name(dtype));
                   })
      .def_prop_ro("shape", ShapeOf)
      .def_prop_ro("producer", [](const ValueRef& self) { return Maybe(self.state, self.Get().producer()); })
      .def_prop_ro("readers", ReadersOf)
      .def_prop_ro("is_input", [](const ValueRef& self) { return self.Get().is_input(); })
      .def_prop_ro("is_output", [](const ValueRef& self) { return self.Get().IsOutput(); })
      .def_prop_ro("constant", [](const ValueRef& self) { return ToArray(self.Get().constant()); })
      .def_prop_ro("weight", [](const ValueRef& self) { return ToArray(self.Get().initializer()); })
      .def(
          "set_weight",
          [](const ValueRef& self, nb::handle array) {
            const TensorPtr tensor = FromArray(array);
            // Dropping an array can run Python code, so the old one outlives the edit.
            const TensorPtr old = self.Get().initializer();
            Check(kEditError, ChangeWeight(self.Get(), tensor));
          },
          nb::arg("array"))
      .def(
          "replace_uses",
          [](const ValueRef& self, const ValueRef& replacement) {
            Check(kEditError, ReplaceUses(self.Get(), *Argument(self.state, replacement)));
          },
          nb::arg("replacement"));
}

void BindNode(nb::module_& module) {
  BindPart<Node>(module, "Node")
      .def_prop_ro("op", [](const NodeRef& self) { return Text(self.Get().op().name); })
      .def_prop_ro("graph", [](const NodeRef& self) { return GraphRef{self.state, &self.Get().graph()}; })
      .def_prop_ro("inputs", [](const NodeRef& self) { return List(self.state, self.Get().inputs()); })
      .def_prop_ro("outputs", [](const NodeRef& self) { return List(self.state, self.Get().outputs()); })
      .def_prop_ro("attributes", AttributesOf)
      .def("attribute", AttributeOf, nb::arg("name"))
      .def(
          "set_attribute",
          [](const NodeRef& self, const std::string& name, nb::handle value) {
            Attribute attribute = FromPython(name, value);
            Check(kEditError, ChangeAttribute(self.Get(), std::move(attribute)));
          },
          nb::arg("name"), nb::arg("value").none())
      .def(
          "set_input",
          [](const NodeRef& self, int slot, const MaybeValue& value) {
            Check(kEditError, ConnectInput(self.Get(), slot, Argument(self.state, value)));
          },
          nb::arg("slot"), nb::arg("value").none())
      .def("remove", [](const NodeRef& self) { Check(kEditError, EraseNode(self.Get())); });
}

}  // namespace

void BindGraph(nb::module_& module) {
  BindValue(module);
  BindNode(module);
  BindPart<Graph>(module, "Graph")
      .def_prop_ro("inputs", [](const GraphRef& self) { return List(self.state, self.Get().inputs()); })
      .def_prop_ro("outputs", OutputsOf)
      .def_prop_ro("initializers", [](const GraphRef& self) { return List(self.state, self.Get().initializers()); })
      .def("nodes", NodesOf, nb::arg("op").none() = nb::none(), nb::kw_only(), nb::arg("recursive") = false)
      .def(
          "find",
          [](const GraphRef& self, std::string_view name) { return Maybe(self.state, FindValue(self.Get(), name)); },
          nb::arg("name"))
      .def("add_node", AddNode, nb::arg("op"), nb::arg("inputs"), nb::arg("attributes").none() = nb::none(),
           nb::kw_only(), nb::arg("outputs") = 1)
      .def(
          "add_weight",
          [](const GraphRef& self, const std::string& name, nb::handle array) {
            const TensorPtr tensor = FromArray(array);
            return ValueRef{self.state, &InsertWeight(self.Get(), name, tensor)};
          },
          nb::arg("name"), nb::arg("array"));
  module.def("add_output", [](const ModelRef& self, const ValueRef& value, const std::string& name) {
    Check(kEditError, InsertOutput(self.state->Get(), *Argument(self.state, value), name));
  });
  module.def("remove_output", [](const ModelRef& self, std::string_view name) {
    Check(kEditError, EraseOutput(self.state->Get(), name));
  });
}

}  // namespace ortopt::python
