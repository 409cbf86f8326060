// WriteModel and PrintModelText.
#include "io/encode.h"
#include "io/io.h"
#include "io/names.h"

namespace ortopt {

absl::StatusOr<std::string> PrintModelText(Model& model) {
  NameValues(model);
  return EncodedModel(model).Print();
}

}  // namespace ortopt
