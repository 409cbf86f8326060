#include "passes/pipeline.h"

#include "catch2/catch_test_macros.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "passes/runner.h"
#include "tests/support/run_pass.h"
#include "tools/json.h"

namespace ortopt {
namespace {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::StartsWith;

enum class Mode { kFast, kExact };

struct DemoOptions {
  bool flag = false;
  int64_t bits = 4;
  double ratio = 0.5;
  std::optional<ByteSize> size;
  Mode mode = Mode::kExact;
  std::vector<std::string> skip = {"gelu"};
  ShapeMap shapes;
  NumberMap values;

  static void Describe(OptionTable<DemoOptions>& table) {
    table.Add("flag", &DemoOptions::flag, "");
    table.Add("bits", &DemoOptions::bits, "").AtLeast(2).AtMost(8);
    table.Add("ratio", &DemoOptions::ratio, "");
    table.Add("size", &DemoOptions::size, "");
    table.AddEnum("mode", &DemoOptions::mode, {{"fast", Mode::kFast}, {"exact", Mode::kExact}}, "");
    table.Add("skip", &DemoOptions::skip, "").OneOf({"gelu", "attention"});
    table.Add("shapes", &DemoOptions::shapes, "");
    table.Add("values", &DemoOptions::values, "");
  }
  absl::Status Check() const { return flag && size ? absl::InvalidArgumentError("choose one") : absl::OkStatus(); }
};

struct Demo {
  using Options = DemoOptions;
  static constexpr std::string_view kName = "demo";
  static constexpr std::string_view kSummary = "Remember the options.";
  static inline Options given;
  static absl::Status Run(Model&, const Options& options, PassContext&) { return given = options, absl::OkStatus(); }
};

Registry TestPasses() {
  Registry registry;
  registry.Add<Demo>();
  registry.Add({"needy", "", {OptionSpec{"key", "", std::string()}.Required()}});
  registry.Add({"mistype", "", {}, [](Model& model, const OptionValues&, PassContext&) {
                  model.graph().sink().next()->SetInput(1, model.graph().inputs()[1]);
                  return absl::OkStatus();
                }});
  registry.Add({"refuse", "", {}, [](Model&, const OptionValues&, PassContext&) { return absl::AbortedError("no"); }});
  return registry;
}

constexpr std::string_view kAdd = R"(
  <ir_version: 8, opset_import: ["" : 17]>
  g (float[2] x, int64[2] n) => (float[2] y) { [sum] y = Add(x, x) })";

absl::StatusOr<std::vector<PassResult>> RunTestPasses(std::string_view passes, std::string_view text = kAdd) {
  const std::unique_ptr<Model> model = ParseModel(text);
  return RunSteps(*model, ParseSteps(passes, "test", TestPasses()).value(), Target::Resolve("ort", "", *model).value());
}

TEST_CASE("Options of every type reach the pass, and the others keep their defaults") {
  REQUIRE(RunTestPasses(R"({"pass": "demo", "bits": 8, "ratio": 2, "size": "1.5 GiB", "mode": "fast", "skip": [],
                            "shapes": {"x": ["batch", 3]}, "values": {"a": true, "b": -0.5}})")
              .ok());
  CHECK(!Demo::given.flag);
  CHECK(Demo::given.bits == 8);
  CHECK(Demo::given.ratio == 2);
  CHECK(Demo::given.size->bytes == 1610612736);
  CHECK(Demo::given.mode == Mode::kFast);
  CHECK(Demo::given.skip.empty());
  CHECK(Demo::given.shapes == ShapeMap{{"x", {"batch", 3}}});
  CHECK(Demo::given.values == NumberMap{{"a", 1}, {"b", -0.5}});

  REQUIRE(RunTestPasses("demo").ok());
  CHECK(
      (Demo::given.bits == 4 && !Demo::given.size && Demo::given.mode == Mode::kExact && Demo::given.skip.size() == 1));
}

TEST_CASE("Byte sizes take decimal and binary units") {
  for (const auto& [text, bytes] :
       {std::pair<const char*, int64_t>{"2GB", 2000000000}, {"512 mib", 536870912}, {"7", 7}}) {
    CHECK(ParseByteSize(text).value().bytes == bytes);
  }
  for (const char* text : {"", "GB", "-1GB", "2 G B", "1,5GB", "1.2.3", "99999999TB"}) CHECK(!ParseByteSize(text));
}

TEST_CASE("An error in a pipeline gives its line, its cause and the nearest name") {
  const std::pair<std::string, const char*> cases[] = {
      {"{\n\"pases\": []}", "p.json:2: unknown key 'pases'; did you mean 'passes'?"},
      {"{\"passes\": [\r\n\"demo\",\r\n\"dmeo\"]}", "p.json:3: unknown pass 'dmeo'; did you mean 'demo'?"},
      {R"({"passes": ["quantize"]})", "p.json:1: unknown pass 'quantize'; choose from demo, mistype, needy, refuse"},
      {"{\"passes\": [{\"pass\": \"demo\",\n\"bit\": 4\n}]}",
       "p.json:2: pass 'demo' has no option 'bit'; did you mean 'bits'?"},
      {R"({"passes": [{"pass": "demo", "bits": "4"}]})",
       "p.json:1: 'bits' of pass 'demo' must be a whole number, not the string \"4\""},
      {R"({"passes": [{"pass": "demo", "bits": 4.5}]})", "p.json:1: 'bits' of pass 'demo' must be a whole number"},
      {R"({"passes": [{"pass": "demo", "bits": 9}]})", "p.json:1: 'bits' of pass 'demo' must be at most 8, not 9"},
      {R"({"passes": [{"pass": "demo", "size": -1}]})", "p.json:1: 'size' of pass 'demo' must be a size"},
      {R"({"passes": [{"pass": "demo", "mode": "Fast"}]})",
       "p.json:1: 'mode' of pass 'demo' cannot be 'Fast'; did you mean 'fast'?"},
      {R"({"passes": [{"pass": "demo", "skip": ["atention"]}]})",
       "p.json:1: 'skip' of pass 'demo' cannot be 'atention'; did you mean 'attention'?"},
      {"{\"passes\": [{\"pass\": \"demo\", \"skip\": [\nnull]}]}",
       "p.json:2: 'skip' of pass 'demo' must be a list of strings, but holds null"},
      {R"({"passes": [{"pass": "demo", "flag": true, "size": 1}]})", "p.json:1: pass 'demo': choose one"},
      {R"({"passes": ["needy"]})", "p.json:1: pass 'needy' needs the option 'key'"},
      {R"({"passes": [{"bits": 4}]})", "p.json:1: this step lacks the key 'pass'"},
      {"{\"passes\": [],\n\"passes\": []}", "p.json:2: 'passes' is already given on line 1"},
      {"{\"passes\": [],\n\"target\": \"ort-0.9\"}", "p.json:2: "},
      {R"({"version": 2, "steps": []})", "p.json:1: this pipeline has version 2"},
      {"{\"passes\": [\"demo\",\n]}", "p.json:2: JSON allows no comma before a closing bracket"},
      {R"({"input": "models\model.onnx"})", "p.json:1: a backslash starts an escape"},
      {"{\n\"input\": \"mod\xE8le.onnx\"}", "p.json:2: this line is not UTF-8"},
      {std::string("\xFF\xFE{\0}\0", 6), "p.json:1: this is UTF-16"},
      {std::string(100000, '['), "p.json:1: values are nested more than 64 deep"},
      {"", "p.json:1: the file is empty"},
      {"{\n\"passes\" []}", "p.json:2: not valid JSON"},
      {"[]", "p.json:1: a pipeline must be an object"},
      {"{}", "p.json:1: the key 'passes' is missing"},
  };
  for (const auto& [json, error] : cases) {
    CHECK_THAT(std::string(ParsePipeline(json, "p.json", TestPasses()).status().message()), StartsWith(error));
  }
}

TEST_CASE("A byte-order mark, Windows line ends, comments and accents change nothing") {
  const auto saved =
      ParsePipeline("\xEF\xBB\xBF// Top.\r\n{\"input\": \"modèle.onnx\", /* here */\r\n\"passes\": [\"demo\"]}\r\n",
                    "p", TestPasses());
  REQUIRE(saved.ok());
  CHECK(saved->input == "modèle.onnx");
  CHECK(saved->steps.size() == 1);
}

TEST_CASE("A printed pipeline parses to itself") {
  const std::string json =
      R"({"target": "onnx", "passes": ["demo", {"pass": "demo", "size": "1KB", "shapes": {"x": ["N", 2]}}]})";
  const std::string printed = ToJson(ParsePipeline(json, "p", TestPasses()).value());
  CHECK_THAT(printed, ContainsSubstring("\"size\": 1000") && ContainsSubstring("\"N\"") && ContainsSubstring("onnx"));
  CHECK(ToJson(ParsePipeline(printed, "p", TestPasses()).value()) == printed);
}

// Never edit this text: files like it are stored in users' projects.
TEST_CASE("A version 1 pipeline still opens") {
  const auto pipeline = ParsePipeline(R"({
    "input": "../models/gpt2-tiny.onnx", "output": "../build/gpt2-tiny.opt.onnx", "target": "ort-1.17",
    "passes": ["unify-dtypes", "simplify", {"pass": "fuse", "skip": ["attention"]},
               "downgrade-ir", {"pass": "reshard", "max_shard_size": "2GB"}]})",
                                      "p");
  CHECK(pipeline.status() == absl::OkStatus());
}

TEST_CASE("Every preset opens, and names no files") {
  for (const std::string& name : PresetNames()) {
    const auto preset = LoadPipeline(name);
    REQUIRE(preset.status() == absl::OkStatus());
    CHECK((preset->input.empty() && preset->output.empty() && !preset->description.empty()));
  }
  CHECK_THAT(std::string(LoadPipeline("gpt2.json").status().message()), ContainsSubstring("did you mean 'gpt2'?"));
}

TEST_CASE("A pass that breaks the graph is named, with the node") {
  CHECK_THAT(std::string(RunTestPasses("demo,mistype,demo").status().message()),
             StartsWith("pass 'mistype' broke the graph: Add node 'sum'"));
  CHECK(RunTestPasses("demo,refuse").status() == absl::AbortedError("refuse: no"));
}

TEST_CASE("A defect that the source came with is blamed on no pass") {
  const auto results = RunTestPasses("demo", R"(
    <ir_version: 8, opset_import: ["" : 17]>
    g (float[2] x, int64[2] n) => (float[2] y) { y = Add(x, n) })");
  REQUIRE(results.ok());
  CHECK(!results->front().changed);
}

TEST_CASE("IsSameGraphAs ignores names and order, and nothing else") {
  const auto graph = [](std::string_view body) {
    return std::string(R"(<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y) )").append(body);
  };
  const IsSameGraphAs same(graph("<float c = {2}> { a = Elu(x) b = Mul(x, c) y = Sub(a, b) }"));
  CHECK(same.match(ParseModel(graph("<float k = {2}> { q = Mul(x, k) p = Elu<alpha = 1.0>(x) y = Sub(p, q) }"))));
  for (const char* body : {"<float c = {3}> { a = Elu(x) b = Mul(x, c) y = Sub(a, b) }",
                           "<float c = {2}> { a = Elu(x) b = Mul(x, c) y = Sub(b, a) }",
                           "<float c = {2}> { a = Elu<alpha = 2.0>(x) b = Mul(x, c) y = Sub(a, b) }",
                           "<float c = {2}> { a = Elu(x) b = Mul(x, c) y = Sub(a, b) dead = Neg(x) }"}) {
    CHECK(!same.match(ParseModel(graph(body))));
  }
}

}  // namespace
}  // namespace ortopt
