// From protobuf messages to the IR. The messages are used up.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "graph/errors.h"
#include "graph/model.h"
#include "graph/opaque.h"
#include "io/data_files.h"
#include "io/skeleton.h"

namespace onnx {
class AttributeProto;
class GraphProto;
class ModelProto;
class SparseTensorProto;
class TensorProto;
}  // namespace onnx

namespace ortopt {

// Where the bytes are that a message does not hold itself. Empty for a model that came from text.
struct TensorSources {
  TensorPtr model_file;
  std::span<const WireField> payloads;
  DataFiles* data_files = nullptr;
  const Weights* weights = nullptr;
};

// `proto` must live in an arena. The nodes of `pieces` are more nodes of its main graph. The result is null if one of
// those is damaged. The model must not be used if any faults are added.
std::unique_ptr<Model> DecodeModel(onnx::ModelProto& proto, const ModelPieces& pieces, const TensorSources& sources,
                                   std::vector<std::string>& faults);

using SubgraphDecoder = absl::FunctionRef<Graph*(onnx::GraphProto&)>;
absl::Status DecodeAttribute(onnx::AttributeProto& proto, const TensorSources& sources, SubgraphDecoder decode_subgraph,
                             Attribute& attribute);

// Leaves the name and the annotations in the message.
absl::StatusOr<TensorPtr> DecodeTensor(onnx::TensorProto& proto, const TensorSources& sources);
// The same, but ignores the message's data in favour of `given`, which must have its type and shape.
absl::StatusOr<TensorPtr> ReplaceTensor(onnx::TensorProto& proto, const TensorPtr& given);
absl::StatusOr<std::shared_ptr<const SparseTensor>> DecodeSparseTensor(onnx::SparseTensorProto& proto,
                                                                       const TensorSources& sources);

}  // namespace ortopt
