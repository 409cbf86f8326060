// The module ortopt._core, its errors and its tensors. ortopt/_core.pyi describes what it holds.
#include <nanobind/ndarray.h>

#include <algorithm>

#include "python/binding/binding.h"
#include "tools/version.h"

namespace ortopt::python {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using BytesView = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>;

// Reads an array where it lies. Releasing the array takes the GIL, so any thread may drop the tensor.
class ArrayTensor final : public Tensor {
 public:
  ArrayTensor(DType dtype, Ints dims, Bytes bytes) : Tensor(dtype, std::move(dims)), bytes_(std::move(bytes)) {}

  const std::byte* data() const override { return reinterpret_cast<const std::byte*>(bytes_.data()); }
  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    if (offset < 0 || std::ssize(out) > num_bytes() - offset) return absl::OutOfRangeError("read past an array's end");
    std::copy_n(data() + offset, out.size(), out.data());
    return absl::OkStatus();
  }

 private:
  Bytes bytes_;
};

TensorRef TensorOfBytes(std::string_view dtype, const Ints& dims, const Bytes& bytes) {
  const auto tensor = std::make_shared<ArrayTensor>(DTypeNamed(dtype).value_or(DType::kUnknown), dims, bytes);
  if (!CountElements(dims) || std::cmp_not_equal(tensor->num_bytes(), bytes.size())) {
    Raise("EditError", "the bytes do not fit the type and shape");
  }
  return {tensor};
}

TensorRef TensorOfStrings(const Ints& dims, const std::vector<nb::bytes>& elements) {
  if (CountElements(dims) != std::ssize(elements)) Raise("EditError", "the strings do not fit the shape");
  std::vector<std::string> strings;
  strings.reserve(elements.size());
  for (const nb::bytes& element : elements) strings.emplace_back(element.c_str(), element.size());
  return {TensorFromStrings(dims, std::move(strings))};
}

BytesView View(const TensorRef& self) {
  using Memory = std::shared_ptr<const std::byte>;
  auto* memory = new Memory(Check("ModelError", WithoutGil([&] { return ViewBytes(self.tensor); })));
  const nb::capsule owner(memory, [](void* held) noexcept { delete static_cast<Memory*>(held); });
  return {reinterpret_cast<const uint8_t*>(memory->get()), {static_cast<size_t>(self.tensor->num_bytes())}, owner};
}

nb::list Strings(const TensorRef& self) {
  nb::list strings;
  if (!self.tensor->strings()) return strings;
  for (const std::string& element : *self.tensor->strings()) strings.append(Text(element));
  return strings;
}

}  // namespace

void Raise(const char* error, std::string_view message) {
  nb::object cause = nb::none();
  if (PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    const nb::python_error pending;
    cause = nb::borrow(pending.value());
    if (pending.traceback().is_valid()) cause.attr("__traceback__") = pending.traceback();
  }
  const nb::object type = nb::module_::import_("ortopt.errors").attr(error);
  const nb::object exception = type(Text(message));
  if (!cause.is_none()) exception.attr("__cause__") = cause;
  PyErr_SetObject(type.ptr(), exception.ptr());
  throw nb::python_error();
}

nb::str Text(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape"));
}

nb::object ToArray(const TensorPtr& tensor) {
  if (!tensor) return nb::none();
  TensorRef held{tensor};
  return nb::module_::import_("ortopt._arrays").attr("as_array")(std::move(held));
}

TensorPtr FromArray(nb::handle array) {
  return nb::cast<TensorRef>(nb::module_::import_("ortopt._arrays").attr("as_tensor")(array)).tensor;
}

Model& ModelState::Get() const {
  if (!model) Raise("StaleError", "this was lent to a pass that has ended");
  if (busy) Raise("StaleError", "the model is busy in another call. A pass must use the model that it is given");
  if (spoiled) {
    Raise("StaleError", "a pipeline failed on this model, and may have left it half rewritten. Load it again");
  }
  return *model;
}

void BindTensor(nb::module_& module) {
  nb::class_<TensorRef>(module, "Tensor")
      .def_static("of_bytes", TensorOfBytes)
      .def_static("of_strings", TensorOfStrings)
      .def_prop_ro("dtype", [](const TensorRef& self) { return Name(self.tensor->dtype()); })
      .def_prop_ro("dims", [](const TensorRef& self) { return self.tensor->dims(); })
      .def("view", View)
      .def("strings", Strings);
}

}  // namespace ortopt::python

NB_MODULE(_core, module) {
  // What a daemon thread holds at exit is never freed, and is no fault of the user's.
  nanobind::set_leak_warnings(false);
  module.attr("VERSION") = ortopt::Version();
  ortopt::python::BindTensor(module);
  ortopt::python::BindGraph(module);
  ortopt::python::BindModel(module);
}
