#include "graph/dim.h"

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <limits>
#include <random>

namespace ortopt {
namespace {

constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();

struct Symbols {
  DimPool pool;
  Dim batch = pool.Named("batch");
  Dim past = pool.Named("past");
  Dim seq = pool.Named("seq");
};

// An expression beside its value at each of some points; nothing where it divides by 0 or does not broadcast.
constexpr int kPoints = 12;
struct Sample {
  Dim dim;
  std::array<std::optional<int64_t>, kPoints> values;
};

Dim Apply(int op, Dim a, Dim b) {
  constexpr std::array<Dim (*)(Dim, Dim), 7> kOps = {operator+, operator-, operator*, FloorDiv, Min, Max, Broadcast};
  return kOps[op](a, b);
}

std::optional<int64_t> ApplyToNumbers(int op, int64_t a, int64_t b) {
  if (std::max(std::abs(a), std::abs(b)) > 1'000'000) return std::nullopt;
  if (op == 3) return b == 0 ? std::nullopt : std::optional((a - ((a % b) + b) % b) / b);
  if (op == 6)
    return std::min(a, b) >= 0 && (a == b || a == 1 || b == 1) ? std::optional(a == 1 ? b : a) : std::nullopt;
  return std::array{a + b, a - b, a * b, int64_t{0}, std::min(a, b), std::max(a, b)}[op];
}

}  // namespace

TEST_CASE_METHOD(Symbols, "Polynomials have one form") {
  CHECK((past + seq) - past == seq);
  CHECK((past + 1) * (past - 1) == past * past - 1);
  CHECK(ExactDiv(batch * seq * 768, batch * 768) == seq);
  CHECK(ExactDiv(batch * (past + seq + 1) * 4, past + seq + 1) == batch * 4);
  CHECK_FALSE(ExactDiv(batch * 6, 4));
  CHECK_FALSE(ExactDiv(batch + seq, seq));
  CHECK_FALSE(ExactDiv(batch, 0));
  CHECK(SymbolsOf(Min(seq, 7) * batch + seq) == std::vector{batch, seq});
  CHECK(Substitute(Min(seq, 7) * batch, [&](Dim atom) { return atom == seq ? std::optional<Dim>(9) : std::nullopt; }) ==
        batch * 7);
}

TEST_CASE_METHOD(Symbols, "Floor divisions of strided convolutions collapse") {
  const auto halve = [](Dim size) { return FloorDiv(size + 2 - 3, 2) + 1; };
  CHECK(halve(halve(halve(seq))) == FloorDiv(seq + 7, 8));
  CHECK(halve(seq).lower_bound() == 0);
  CHECK(0 - FloorDiv(0 - seq, 2) == halve(seq));
  CHECK(FloorDiv(seq * 6 + 3, 4) == FloorDiv(seq * 3 + 1, 2));
  CHECK(FloorDiv(batch * seq * 3, batch * 2) == FloorDiv(seq * 3, 2));
  CHECK(Min(FloorDiv(seq, 2) * 2, seq) == FloorDiv(seq, 2) * 2);
  CHECK(FloorDiv(seq, 2) * 2 != seq);
}

TEST_CASE_METHOD(Symbols, "The clamps of Slice disappear where they cannot bind") {
  CHECK(Min(seq, kHighest) == seq);
  CHECK(Min(batch * seq * 768, kHighest) == batch * seq * 768);
  CHECK(Max(seq + kLowest, 0) == 0);
  CHECK(Max(0, past + seq) == past + seq);
  CHECK(Min(past, past + seq) == past);
  CHECK(Min(Min(seq, 512), 1024) == Min(seq, 512));
  CHECK(Max(0, seq - Min(1, seq)) == Max(seq - 1, 0));
  CHECK(Max(seq - 1, 0).lower_bound() == 0);
  CHECK(ProvedLessOrEqual(Min(past, 64), Min(past + seq, 64)));
  CHECK(ProvedLessOrEqual(batch * Min(seq, 8), batch * seq));
  CHECK(ProvedLessOrEqual(seq, seq * seq));
  CHECK_FALSE(ProvedLessOrEqual(seq * 2, seq * seq));
  CHECK_FALSE(ProvedLessOrEqual(seq, batch * seq));
}

TEST_CASE_METHOD(Symbols, "A learned bound holds for a sum and for its parts, until it is forgotten") {
  CHECK(Min(past + seq, 1024) != past + seq);
  CHECK(pool.Bound(past + seq, 0, 1024));
  CHECK_FALSE(pool.Bound(past + seq, 0, 2048));
  CHECK(Min(past + seq, 1024) - Min(past, 1024) == seq);
  CHECK(Min(past + seq, 1023) != past + seq);
  pool.ForgetBounds();
  CHECK(Min(past, 1024) != past);
}

TEST_CASE_METHOD(Symbols, "A broadcast keeps only the sizes that can matter") {
  CHECK(Broadcast(seq, 1) == seq);
  CHECK(Broadcast(seq, 4) == 4);
  CHECK(Broadcast(Broadcast(batch, seq), Broadcast(past, batch)) == Broadcast(seq, Broadcast(batch, past)));
  CHECK(Broadcast(Min(past + seq, 1024), past + seq) == past + seq);
  CHECK(Broadcast(seq * 2, batch) == seq * 2);
  CHECK(Broadcast(batch, batch * seq) == batch * seq);
  CHECK(Broadcast(seq, past + seq) != past + seq);
}

TEST_CASE_METHOD(Symbols, "Different values have different text") {
  CHECK((past + seq).ToString() == "past + seq");
  CHECK((batch * seq * 2 - Min(seq, 4) - 1).ToString() == "2*batch*seq - min(seq, 4) - 1");
  const Dim named = pool.Named("past + 1");
  CHECK(named.ToString() == "past + 1");
  CHECK((past + 1).ToString() != named.ToString());
  CHECK((named + 1).ToString() == "'past + 1' + 1");
  CHECK(pool.UnknownSize(1, 0, nullptr) == pool.UnknownSize(1, 0, nullptr));
  CHECK(pool.UnknownSize(1, 0, nullptr).ToString() != pool.UnknownSize(1, 1, nullptr).ToString());
}

TEST_CASE_METHOD(Symbols, "Overflow and growth give opaque atoms") {
  const Dim huge = Dim(kHighest) * 4;
  CHECK(huge.atom()->kind == Atom::Kind::kOpaque);
  CHECK(huge != Dim(kHighest) * 8);
  CHECK((huge * seq).atom()->kind == Atom::Kind::kOpaque);
  CHECK_FALSE(FloorDiv(kLowest, -1).is_constant());
  CHECK_FALSE(FloorDiv(seq, 0).is_constant());
  Dim deep = seq;
  for (int i = 0; i < 300; ++i) deep = FloorDiv(deep * (past + 1), batch + i);
  CHECK(deep.ToString().size() < 5000);
  CHECK(deep.lower_bound() >= 0);
}

TEST_CASE("The algebra and its proofs agree with integer arithmetic") {
  std::mt19937 random(1);
  const auto pick = [&](size_t count) { return static_cast<int>(random() % count); };
  for (int round = 0; round < 150; ++round) {
    DimPool pool;
    std::vector<Sample> samples = {{pool.Named("a")}, {pool.Named("b")}, {pool.UnknownElement(0, 0, nullptr)}};
    for (int point = 0; point < kPoints; ++point) {
      for (int i = 0; i < 3; ++i) samples[i].values[point] = pick(point < 6 ? 3 : 12) - (i == 2 ? point / 2 : 0);
    }
    if (round % 3 == 0) pool.Bound(samples[0].dim + samples[1].dim, 0, 22);
    for (const int constant : {0, 1, 2, 3, -2, 8}) samples.emplace_back(constant).values.fill(constant);

    for (int step = 0; step < 30; ++step) {
      const Sample a = samples[samples.size() - 1 - pick(pick(2) ? 3 : samples.size())];
      const Sample b = samples[pick(samples.size())];
      const int op = pick(7);
      Sample& result = samples.emplace_back(Apply(op, a.dim, b.dim));
      const Sample& other = samples[pick(samples.size())];
      for (int point = 0; point < kPoints; ++point) {
        if (!a.values[point] || !b.values[point]) continue;
        const auto value = result.values[point] = ApplyToNumbers(op, *a.values[point], *b.values[point]);
        if (!value) continue;
        const Dim evaluated = Substitute(result.dim, [&](Dim atom) -> std::optional<Dim> {
          const auto symbol = std::ranges::find(samples.begin(), samples.begin() + 3, atom, &Sample::dim);
          return symbol == samples.begin() + 3 ? std::nullopt : symbol->values[point];
        });
        const int64_t rival = other.values[point].value_or(*value);
        const bool right = evaluated.constant().value_or(*value) == *value && result.dim.lower_bound() <= *value &&
                           *value <= result.dim.upper_bound() &&
                           (*value <= rival || !ProvedLessOrEqual(result.dim, other.dim)) &&
                           (other.values[point] != value || !ProvedDifferent(result.dim, other.dim));
        if (!right) {
          FAIL("op " << op << " of " << a.dim.ToString() << " and " << b.dim.ToString() << " gave "
                     << result.dim.ToString() << " for " << *value << ", beside " << other.dim.ToString());
        }
      }
    }
  }
}

}  // namespace ortopt
