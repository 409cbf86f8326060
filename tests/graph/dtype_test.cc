#include "graph/dtype.h"

#include <catch2/catch_test_macros.hpp>

namespace ortopt {

TEST_CASE("A cast is lossless only if every value survives it") {
  CHECK(IsLosslessCast(DType::kFloat16, DType::kFloat));
  CHECK(IsLosslessCast(DType::kUint8, DType::kInt16));
  CHECK(IsLosslessCast(DType::kInt32, DType::kDouble));
  CHECK(IsLosslessCast(DType::kBool, DType::kFloat16));
  CHECK_FALSE(IsLosslessCast(DType::kBfloat16, DType::kFloat16));
  CHECK_FALSE(IsLosslessCast(DType::kInt8, DType::kUint64));
  CHECK_FALSE(IsLosslessCast(DType::kInt32, DType::kFloat));
  CHECK_FALSE(IsLosslessCast(DType::kFloat16, DType::kInt64));
  CHECK_FALSE(IsLosslessCast(DType::kUint8, DType::kBool));
}

}  // namespace ortopt
