// The releases of ONNX Runtime that we know, and sets of them.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace ortopt {

struct Release {
  int minor;  // The N of 1.N.
  int ir_version;
  int opset;
  int ml_opset;

  // The newest version of a domain that loads. One that the runtime does not know has no limit.
  int64_t MaxOpset(std::string_view domain) const;
};

// Oldest first, with none missing.
std::span<const Release> KnownReleases();
const Release& ReleaseNumbered(int minor);
// "1.17"
std::string ReleaseName(int minor);

class Releases {
 public:
  constexpr Releases() = default;
  // Both ends are included.
  static constexpr Releases Between(int first, int last) {
    return Releases((~uint64_t{0} << first) & (~uint64_t{0} >> (kLast - last)));
  }
  static constexpr Releases Before(int minor) { return Between(0, minor - 1); }
  static constexpr Releases All() { return Between(0, kLast); }
  // The known releases from this one on.
  static Releases From(int minor) { return Between(minor, KnownReleases().back().minor); }
  static Releases Known() { return From(KnownReleases().front().minor); }

  constexpr bool empty() const { return bits_ == 0; }
  constexpr int oldest() const { return std::countr_zero(bits_); }
  constexpr int newest() const { return kLast - std::countl_zero(bits_); }
  // "ONNX Runtime 1.16 to 1.19", by the ends alone.
  std::string ToString() const;

  friend constexpr Releases operator&(Releases a, Releases b) { return Releases(a.bits_ & b.bits_); }
  friend constexpr Releases operator|(Releases a, Releases b) { return Releases(a.bits_ | b.bits_); }
  friend constexpr Releases operator-(Releases a, Releases b) { return Releases(a.bits_ & ~b.bits_); }
  friend constexpr bool operator==(Releases, Releases) = default;

 private:
  static constexpr int kLast = 63;
  constexpr explicit Releases(uint64_t bits) : bits_(bits) {}
  uint64_t bits_ = 0;
};

}  // namespace ortopt
