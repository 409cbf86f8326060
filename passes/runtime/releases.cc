#include "passes/runtime/releases.h"

#include <limits>

#include "absl/strings/str_cat.h"
#include "graph/op.h"

namespace ortopt {
namespace {

// NOLINTNEXTLINE(modernize-avoid-c-arrays): the included file decides the size.
constexpr Release kReleases[] = {
#include "passes/runtime/releases.inc"
};

}  // namespace

int64_t Release::MaxOpset(std::string_view domain) const {
  if (CanonicalDomain(domain).empty()) return opset;
  if (domain == kMlDomain) return ml_opset;
  const bool has_one_version = domain == kContribDomain || domain == "com.microsoft.nchwc" ||
                               domain == "ai.onnx.training" || domain == "ai.onnx.preview.training";
  return has_one_version ? 1 : std::numeric_limits<int64_t>::max();
}

std::span<const Release> KnownReleases() { return kReleases; }

const Release& ReleaseNumbered(int minor) { return kReleases[minor - kReleases[0].minor]; }

std::string ReleaseName(int minor) { return absl::StrCat("1.", minor); }

std::string Releases::ToString() const {
  const std::string first = absl::StrCat("ONNX Runtime ", ReleaseName(oldest()));
  return oldest() == newest() ? first : absl::StrCat(first, " to ", ReleaseName(newest()));
}

}  // namespace ortopt
