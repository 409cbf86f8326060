#include <cmath>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/substitute.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "passes/extract.h"
#include "tests/support/run_pass.h"
#include "tools/diff.h"
#include "tools/files.h"
#include "tools/optimize.h"
#include "tools/text.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;

constexpr std::string_view kChain = R"(
  <ir_version: 8, opset_import: ["" : 17]>
  g (float[N,4] x, float[N,4] bias) => (float[N,4] y) <float two = {2}> {
    a = Mul(x, two)
    [leak] b = LeakyRelu<alpha = 0.5>(a)
    c = Add(b, bias)
    y = Tanh(c)
  })";

TEST_CASE("Text that could drive a terminal is escaped, and other text is kept") {
  CHECK(Printable("modèle 模型 🙂") == "modèle 模型 🙂");
  CHECK(Printable("\x1b[2J\r\n\x7f") == R"(\x1b[2J\x0d\x0a\x7f)");
  CHECK(Printable("\xc2\x9b \xff \xc0\x9b \xe2\x82") == R"(\xc2\x9b \xff \xc0\x9b \xe2\x82)");
  CHECK(PrintableLines("a\n\tb") == "a\n\\x09b");
  CHECK(ShellWord("out/a.onnx") == "out/a.onnx");
  CHECK(ShellWord("it's $(x)") == R"sh('it'\''s $(x)')sh");
}

TEST_CASE("Sizes and counts are rounded for reading") {
  CHECK(FormatBytes(999) == "999 B");
  CHECK(FormatBytes(999999) == "1.00 MB");
  CHECK(FormatBytes(13476839424) == "13.5 GB");
  CHECK(FormatCount(-123456) == "-123,456");
}

TEST_CASE("Declines that differ only in names and numbers form one group") {
  Report report;
  report.passes = {{.name = "fuse", .report = {.declined = {{"gelu", "gone", "declined only in the first run"}}}},
                   {.name = "fuse",
                    .report = {.declined = {{"norm", "n0", "no kernel for float16"},
                                            {"gelu", "n1", "constant 'a' has shape [1, 2] and 2 elements"},
                                            {"norm", "n2", "no kernel for float8"},
                                            {"gelu", "n3", "constant 'b.1' has shape [N] and 30 elements"}}}}};
  const std::vector<DeclineGroup> groups = GroupDeclines(report);
  REQUIRE(groups.size() == 3);
  CHECK(groups[0].nodes == std::vector<std::string>{"n1", "n3"});
}

TEST_CASE("Tensors are compared within a tolerance that masks cannot widen") {
  const auto differs = [](std::vector<double> want, std::vector<double> got, DType dtype = DType::kFloat) {
    const OutputError error = CompareTensors(*TensorFromDoubles(dtype, {std::ssize(want)}, want),
                                             *TensorFromDoubles(dtype, {std::ssize(got)}, got), {1e-4, 1e-5});
    return !error.mismatch.empty();
  };
  CHECK(!differs({100, 100, 0, NAN, INFINITY}, {100.01, 100, 0.005, NAN, INFINITY}));
  CHECK(differs({100, 100, 0}, {100, 100, 0.02}));
  CHECK(differs({-3e38, -3e38, 1}, {-3e38, -3e38, 1.01}));
  CHECK(differs({1, 2}, {1, NAN}));
  CHECK(differs({INFINITY}, {1e30}));
  CHECK(differs({1, 2}, {1, 2, 3}));
  CHECK(differs({1e6}, {1e6 + 1}, DType::kInt64));
}

TEST_CASE("Extracting keeps what lies between the named values, and the inputs that it needs") {
  const std::unique_ptr<Model> model = ParseModel(kChain);
  REQUIRE(Extract(*model, {"a"}, {"c"}).ok());
  CHECK_THAT(model, IsSameGraphAs(R"(
    <ir_version: 8, opset_import: ["" : 17]>
    g (float[N,4] bias, float[N,4] a) => (float[N,4] c) { b = LeakyRelu<alpha = 0.5>(a) c = Add(b, bias) })"));
  CHECK(model->graph().initializers().empty());

  CHECK_THAT(Extract(*ParseModel(kChain), {}, {"bais"}).ToString(), ContainsSubstring("did you mean 'bias'?"));
  CHECK_THAT(Extract(*ParseModel(kChain), {"c"}, {"a"}).ToString(), ContainsSubstring("no output depends on 'c'"));
}

TEST_CASE("A diff finds changed attributes, wiring and values") {
  const auto changes = [](std::string_view from, std::string_view to) {
    std::string text(kChain), found;
    text.replace(text.find(from), from.size(), to);
    for (const Change& change : DiffModels({ParseModel(kChain)}, {ParseModel(text)}, false).changes) {
      found += change.item + ": " + change.after + ";";
    }
    return found;
  };
  CHECK(changes("Tanh", "Tanh").empty());
  CHECK(changes("0.5", "0.25") == "b: LeakyRelu(a) alpha=0.25;");
  CHECK(changes("Add(b, bias)", "Add(a, bias)") == "c: Add(a, bias);");
  CHECK(changes("{2}", "{3}") == "two: float[], other values;");
}

TEST_CASE("Verifying names a wrong pass and the first value that it spoils, and writes nothing") {
  const fs::path folder = MakeScratchFolder().value();
  const absl::Cleanup remove = [&] { fs::remove_all(folder); };
  REQUIRE(WriteModel(*ParseModel(kChain), folder / "in.onnx").ok());
  Registry registry;
  for (const auto& [name, alpha] : {std::pair("right", 0.5F), {"wrong", 0.501F}}) {
    registry.Add({name, "", {}, [alpha](Model& model, const OptionValues&, PassContext&) {
                    model.graph().sink().next()->next()->SetAttribute({"alpha", alpha});
                    return absl::OkStatus();
                  }});
  }
  const auto run = [&](std::string_view passes) {
    return OptimizeFile(folder / "in.onnx", folder / "out.onnx",
                        {{.steps = ParseSteps(passes, "", registry).value()}, VerifyOptions()});
  };
  CHECK_THAT(run("right,wrong").status().ToString(),
             ContainsSubstring("output 'y' differs") && ContainsSubstring("pass that diverges is 'wrong' (step 2)") &&
                 ContainsSubstring("first value is 'b', from LeakyRelu node 'leak'"));
  CHECK(!fs::exists(folder / "out.onnx"));

  const absl::StatusOr<Report> report = run("right");
  REQUIRE(report.status() == absl::OkStatus());
  CHECK(report->verification->verdict == Verification::Verdict::kPassed);
  CHECK(fs::exists(folder / "out.onnx"));
}

TEST_CASE("The trace of a mismatch passes over a mask whose fill has changed") {
  const fs::path folder = MakeScratchFolder().value();
  const absl::Cleanup remove = [&] { fs::remove_all(folder); };
  const auto write = [&](const char* name, std::string_view fill, std::string_view gain) {
    const std::string text = absl::Substitute(R"(
      <ir_version: 8, opset_import: ["" : 17]>
      g (float[2] x) => (float[2] y) <float[2] mask = {0, $0}, float gain = {$1}> {
        scores = Add(x, mask) p = Softmax(scores) scaled = Mul(p, gain) y = Neg(scaled)
      })",
                                              fill, gain);
    REQUIRE(WriteModel(*ParseModel(text), folder / name).ok());
    return folder / name;
  };
  const fs::path before = write("a.onnx", "-3e38", "2"), after = write("b.onnx", "-30000", "3");
  Verifier verifier = Verifier::Create(before, {}).value();
  REQUIRE(verifier.Compare(after).value().verdict == Verification::Verdict::kMismatch);
  CHECK(verifier.FindDivergence(before, after, folder).value().starts_with("'scaled'"));
}

TEST_CASE("Cancelling at any report of progress leaves no file") {
  const fs::path folder = MakeScratchFolder().value();
  const absl::Cleanup remove = [&] { fs::remove_all(folder); };
  int allowed = 0;
  for (;; ++allowed) {
    LoadedModel source{ParseModel(kChain)};
    int calls = 0;
    const auto report = OptimizeAndWrite(
        source, folder / "out.onnx",
        {.pipeline = LoadPipeline("simplify").value(), .progress = [&](const Progress&) { return calls++ < allowed; }});
    if (report.ok()) break;
    REQUIRE(absl::IsCancelled(report.status()));
    REQUIRE(fs::is_empty(folder));
  }
  CHECK(allowed >= 3);
}

}  // namespace
}  // namespace ortopt
