// What the registries of the runtime's releases hold: operators, their parts, and kernels by element type.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "graph/model.h"
#include "passes/runtime/releases.h"

namespace ortopt {

// An operator, or one of its inputs, outputs or attributes, that not every release has.
struct ContribFeature {
  std::string_view op;
  std::string_view part;  // "input 4", "output 3", an attribute's name, or empty for the operator itself.
  int first_release;
};

std::span<const ContribFeature> FeaturesOf(const Op& op);
bool Uses(const Node& node, const ContribFeature& feature);

// A release that lacks a kernel expands the operator's function body. Whether that runs depends on the kernels for the
// body's operators, which for most functions is certain only for float.
enum class Functions { kOfFloat, kOfAnyType };

// The releases that run the node on a CPU, by a kernel, by computing float16 in float, or as a function. An unknown
// type fits any kernel.
Releases RunsOnCpu(const Node& node, int64_t opset, Functions functions);
// The same, by the type of the first input alone.
Releases RunsOnCpu(const Op& op, int64_t opset, DType dtype);
// The releases with a CPU kernel for that very type.
Releases HasCpuKernel(const Op& op, DType dtype);
// By qualified name, for any release and type. It holds for some operators that have no signature here.
bool HasCpuKernelAt(std::string_view op, int64_t opset);

// Whether CUDA has a kernel for this fused operator. Read from the runtime's source, and not run.
bool HasFusedCudaKernel(const Op& op, DType dtype);

}  // namespace ortopt
