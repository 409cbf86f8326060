// The operator table: what is known about each operator at a model's opsets.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/attribute.h"
#include "graph/dtype.h"

namespace ortopt {

inline constexpr std::string_view kContribDomain = "com.microsoft";
inline constexpr std::string_view kMlDomain = "ai.onnx.ml";

// The standard domain has two names.
inline std::string_view CanonicalDomain(std::string_view domain) { return domain == "ai.onnx" ? "" : domain; }

// One form for ONNX's schemas and for ONNX Runtime's contrib operators.
struct Signature {
  struct TypeVariable {
    std::string name;  // "T". A parameter of one fixed type has a variable of its own.
    DTypeSet dtypes;   // The dense tensor types allowed.
    bool allows_containers = false;
  };
  struct Parameter {
    enum class Arity { kSingle, kOptional, kVariadic, kVariadicOfMixedTypes };
    std::string name;
    int type_variable = 0;
    Arity arity = Arity::kSingle;
  };
  struct AttributeSpec {
    std::string name;
    bool required = false;
    AttributeValue default_value;  // monostate if there is none.
    size_t type = 0;               // Which of AttributeValue's types it takes; 0 if that is not known.

    bool Accepts(const AttributeValue& value) const {
      return value.index() != 0 && (type == 0 || value.index() == type);
    }
  };

  int since_version = 1;
  bool is_contrib = false;  // ONNX Runtime's own, though it may be in the standard domain.
  std::vector<TypeVariable> type_variables;
  std::vector<Parameter> inputs;
  std::vector<Parameter> outputs;
  std::vector<AttributeSpec> attributes;

  // The parameter for a slot, a variadic one for every slot from its own on; null if there is none.
  const Parameter* input(int slot) const;
  const Parameter* output(int slot) const;
  std::optional<int> FindInput(std::string_view name) const;
  const AttributeSpec* FindAttribute(std::string_view name) const;
};

// Null if the operator is unknown or absent at that version. The result lives as long as the program. Thread-safe.
const Signature* FindSignature(std::string_view domain, std::string_view type, int64_t version);

// The newest version of the standard domain whose operators are known.
int64_t NewestKnownOpset();

struct OpTraits {
  // Its outputs depend on its inputs and attributes alone. Not so for anything random or unknown. For control flow
  // and Dropout, ask the node: IsPure in graph/purity.h.
  bool pure = false;
  // One output, each element of which depends only on the input elements at its place, after broadcasting.
  bool elementwise = false;
  bool commutative = false;
};

// `name` is as in Op::name, and has a signature.
OpTraits TraitsOf(std::string_view name);

// An operator as one model sees it. Model::FindOp interns these.
struct Op {
  int id = 0;          // Dense within the model, for tables.
  std::string domain;  // Empty for the standard domain.
  std::string type;
  std::string overload;
  std::string name;                      // "Add", "com.microsoft.Gelu".
  const Signature* signature = nullptr;  // Null if unknown, as for a call of a local function.
  OpTraits traits;
};

}  // namespace ortopt
