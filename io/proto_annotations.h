// Annotations to and from protobuf messages.
//
// The reader takes each field that the IR models out of its message, and keeps what is left as it is. The writer
// starts each message from that remainder. So unknown fields survive without being named anywhere.
#pragma once

#include <string>
#include <utility>

#include "graph/declaration.h"
#include "onnx/onnx_pb.h"

namespace ortopt {

// An empty name stays in the message, which remembers that it was there.
template <typename Proto>
std::string TakeName(Proto& proto) {
  if (proto.name().empty()) return "";
  std::string name = std::move(*proto.mutable_name());
  proto.clear_name();
  return name;
}

// Call this last, on a message from which all that the IR models has been cleared.
template <typename Proto>
AnnotationsPtr TakeAnnotations(Proto& proto) {
  if (proto.ByteSizeLong() == 0) return nullptr;
  auto annotations = std::make_shared<Annotations>();
  if (!proto.doc_string().empty()) {
    annotations->doc = std::move(*proto.mutable_doc_string());
    proto.clear_doc_string();
  }
  if constexpr (requires { proto.metadata_props(); }) {
    annotations->metadata.reserve(proto.metadata_props_size());
    for (onnx::StringStringEntryProto& entry : *proto.mutable_metadata_props()) {
      annotations->metadata.emplace_back(std::move(*entry.mutable_key()), std::move(*entry.mutable_value()));
    }
    proto.clear_metadata_props();
  }
  const auto take_configurations = [&](auto& configurations) {
    for (const auto& one : configurations) annotations->device_configurations.push_back(one.SerializeAsString());
    configurations.Clear();
  };
  if constexpr (requires { proto.configuration(); }) take_configurations(*proto.mutable_configuration());
  if constexpr (requires { proto.device_configurations(); }) {
    take_configurations(*proto.mutable_device_configurations());
  }
  annotations->other_fields = proto.SerializeAsString();
  return annotations;
}

// `bytes` came from serializing a message of this type, so parsing cannot fail.
inline void MergeFields(std::string_view bytes, google::protobuf::MessageLite& proto) {
  if (!bytes.empty()) std::ignore = proto.MergeFromString(bytes);
}

// Call this first, on an empty message.
template <typename Proto>
void PutAnnotations(const AnnotationsPtr& annotations, Proto& proto) {
  if (!annotations) return;
  MergeFields(annotations->other_fields, proto);
  if (!annotations->doc.empty()) proto.set_doc_string(annotations->doc);
  if constexpr (requires { proto.metadata_props(); }) {
    for (const auto& [key, value] : annotations->metadata) {
      onnx::StringStringEntryProto& entry = *proto.add_metadata_props();
      entry.set_key(key);
      entry.set_value(value);
    }
  }
  for (const std::string& bytes : annotations->device_configurations) {
    if constexpr (requires { proto.configuration(); }) MergeFields(bytes, *proto.add_configuration());
    if constexpr (requires { proto.device_configurations(); }) MergeFields(bytes, *proto.add_device_configurations());
  }
}

}  // namespace ortopt
