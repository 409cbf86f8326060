// What the parts of the Python module share: errors, tensors, and handles that cannot dangle.
//
// The GIL guards a model, except while it is busy. Making or reading a Python object can run other threads, so each
// function converts its arguments before it touches the model, and copies its results out before it converts them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "io/io.h"
#include "tools/edit.h"

namespace ortopt::python {

namespace nb = nanobind;

// `error` names a class in ortopt/errors.py. A pending Python exception becomes the cause, unless it is an interrupt.
[[noreturn]] void Raise(const char* error, std::string_view message);

inline void Check(const char* error, const absl::Status& status) {
  if (!status.ok()) Raise(error, status.message());
}

template <typename T>
T Check(const char* error, absl::StatusOr<T> result) {
  Check(error, result.status());
  return *std::move(result);
}

template <typename Work>
auto WithoutGil(const Work& work) {
  const nb::gil_scoped_release release;
  return work();
}

// A name in a model need not be UTF-8.
nb::str Text(std::string_view text);

struct TensorRef {
  TensorPtr tensor;
};

// These call ortopt/_arrays.py. A null tensor is None.
nb::object ToArray(const TensorPtr& tensor);
TensorPtr FromArray(nb::handle array);

// A model that Python owns, or one that is lent to a Python pass.
struct ModelState {
  // Raises if the model cannot be used now.
  Model& Get() const;

  LoadedModel loaded;      // Empty if the model is lent.
  Model* model = nullptr;  // Null once the loan has ended.
  bool busy = false;       // In use without the GIL.
  bool spoiled = false;    // A pipeline failed part of the way.
  int64_t checked_revision = 0;
};

using StatePtr = std::shared_ptr<ModelState>;

struct ModelRef {
  StatePtr state;
};

// A graph, node or value. It keeps the model alive.
template <typename T>
struct Ref {
  T& Get() const {
    state->Get();
    if (!IsLive(*part)) Raise("StaleError", "this part of the model has been removed");
    return *part;
  }

  StatePtr state;
  T* part;
};

void BindTensor(nb::module_& module);
void BindGraph(nb::module_& module);
void BindModel(nb::module_& module);

}  // namespace ortopt::python
