#include "io/io.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/tensor_ops.h"
#include "io/data_layout.h"
#include "io/names.h"
#include "io/source_file.h"
#include "io/wire.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;

struct TemporaryFolder {
  TemporaryFolder() {
    std::string pattern = fs::temp_directory_path() / "ortopt-test-XXXXXX";
    REQUIRE(mkdtemp(pattern.data()));
    path = pattern;
  }
  ~TemporaryFolder() { fs::remove_all(path); }

  fs::path path;
};

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  INFO(result.status().message());
  REQUIRE(result.ok());
  return *std::move(result);
}

std::string WithHeader(std::string_view graph, int ir_version = 10) {
  return absl::StrCat("<ir_version: ", ir_version, R"(, opset_import: ["" : 17]>)", graph);
}

std::unique_ptr<Model> Parse(std::string_view graph, int ir_version = 10) {
  return Unwrap(ParseModelText(WithHeader(graph, ir_version)));
}

// "y=Neg(x) z=If(c){...}"
std::string Outline(const Graph& graph) {
  const auto name = [](std::string* out, const Value* value) { *out += value->name; };
  std::vector<std::string> lines;
  for (const Node& node : graph.nodes()) {
    std::string& line = lines.emplace_back(absl::StrCat(absl::StrJoin(node.outputs(), ",", name), "=", node.op().type,
                                                        "(", absl::StrJoin(node.inputs(), ",", name), ")"));
    for (const Graph* subgraph : node.Subgraphs()) absl::StrAppend(&line, "{", Outline(*subgraph), "}");
  }
  return absl::StrJoin(lines, " ");
}

// As after a pass, which the names alone do not show.
void MarkEdited(Model& model) { model.source_revision = -1; }

TensorPtr Counting(Ints dims, double first = 0) {
  std::vector<double> values(*CountElements(dims));
  std::iota(values.begin(), values.end(), first);
  return TensorFromDoubles(DType::kFloat, std::move(dims), values);
}

std::unique_ptr<Model> ModelHolding(const TensorPtr& tensor) {
  std::unique_ptr<Model> model = Parse("g (float x) => (float y) <float w = {1}> { y = Add(x, w) }");
  model->graph().SetInitializer(*model->graph().initializers()[0], tensor);
  return model;
}

const TensorPtr& WeightOf(const LoadedModel& loaded) { return loaded.model->graph().initializers()[0]->initializer(); }

constexpr std::string_view kBranches = R"(g (float x, bool c) => (float y) {
  y = If(c) <then_branch = t () => (float o) { o = Neg(x) }, else_branch = e () => (float o) { o = Abs(x) }> })";

TEST_CASE("Unsorted nodes are sorted, and move no more than they must") {
  const auto model = Parse(R"(g (float x, bool c) => (float y) {
    a = Neg(x)
    y = If(c) <then_branch = t () => (float o) { o = Neg(p)  p = Abs(late) }, else_branch = e () => (float a) {}>
    b = Neg(x)
    late = Neg(later)
    later = Neg(x) })");
  CHECK(Outline(model->graph()) == "a=Neg(x) later=Neg(x) late=Neg(later) y=If(c){p=Abs(late) o=Neg(p)}{} b=Neg(x)");
}

TEST_CASE("A long chain in reverse is sorted without recursion") {
  std::string nodes;
  for (int i = 50'000; i > 0; --i) absl::StrAppend(&nodes, "v", i, " = Neg(v", i - 1, ")\n");
  const auto model = Parse(absl::StrCat("g (float v0) => (float v50000) {", nodes, "}"));
  CHECK((*model->graph().nodes().begin()).output()->name == "v1");
}

TEST_CASE("A broken graph is refused, with every fault named") {
  const auto [body, message] = GENERATE(table<std::string, std::string>({
      {"{ y = Neg(z) }", "'z' is read by Neg node with output 'y', but no"},
      {"{ z = Neg(x) }", "'y' is read by the outputs of graph 'g'"},
      {"{ y = Neg(x)  y = Abs(x) }", "'y' is defined twice in graph 'g', the second time by Abs"},
      {"{ x = Neg(x)  y = Abs(x) }", "'x' is defined twice"},
      {"<float w = {1}, float w = {2}> { y = Add(x, w) }", "'w' is defined twice"},
      {"<float[3] w = {1, 2}> { y = Add(x, w) }", "tensor 'w': it has 8 bytes of data, but float[3] takes 12"},
      {"{ y = Neg(y) }", "cycle"},
      {"{ y = If(x) <then_branch = t () => (float o) { o = Neg(y) }> }", "cycle"},
      {"{ y = If(x) <then_branch = t () => (float o) { o = Neg(x) }>  z = Neg(o) }", "'o' is read by"},
      {"{ y = Add(p, q)  a = Neg(b)  b = Neg(a)  x = Neg(y) }", "4 problems:\n"},
  }));
  const auto model = ParseModelText(WithHeader("g (float x) => (float y) " + body));
  CHECK_THAT(std::string(model.status().message()), ContainsSubstring(message));
}

TEST_CASE("An initializer may be repeated with the same value") {
  const auto model = Parse("g (float x) => (float y) <float w = {1}, float w = {1}> { y = Add(x, w) }");
  CHECK(model->graph().initializers().size() == 1);
}

TEST_CASE("An omitted operand is dropped only if the operator has no place for it") {
  const auto model = Parse(R"(g (float x) => (float y) { a, "" = Add(x, x, "") y, "" = Dropout(a, "", "", "") })");
  const Node &add = *model->graph().sink().next(), &dropout = *add.next();
  CHECK((add.inputs().size() == 2 && add.outputs().size() == 1));
  CHECK((dropout.inputs().size() == 3 && dropout.outputs().size() == 2));
}

TEST_CASE("Subgraphs nest up to the limit") {
  const auto nested = [](int depth) {
    std::string body = "{ y = Neg(x) }";
    for (int i = 0; i < depth; ++i)
      body = absl::StrCat("{ y = If(x) <then_branch = t () => (float[1] y) ", body, "> }");
    return "g (float x) => (float y) " + body;
  };
  const TemporaryFolder folder;
  Unwrap(WriteModel(*Parse(nested(kMaxGraphNesting)), folder.path / "m.onnx"));
  Unwrap(ReadModel(folder.path / "m.onnx"));
  CHECK_THAT(std::string(ParseModelText(WithHeader(nested(kMaxGraphNesting + 1))).status().message()),
             ContainsSubstring("nested more than 31"));

  std::string bytes;
  for (int i = 0; i < 3'000; ++i) bytes.insert(0, FieldHeader(std::array{6, 5, 1}[i % 3], std::ssize(bytes)));
  std::ofstream(folder.path / "deep.onnx") << "\x08\x08" << FieldHeader(7, std::ssize(bytes)) << bytes;
  CHECK_THAT(std::string(ReadModel(folder.path / "deep.onnx").status().message()),
             ContainsSubstring("nested more than 31"));
}

TEST_CASE("Text that nests too deeply is refused before ONNX's parser recurses") {
  std::string opening;
  for (int i = 0; i < 200'000; ++i) opening += "seq(";
  CHECK_THAT(std::string(ParseModelText(WithHeader("g (" + opening)).status().message()),
             ContainsSubstring("nests brackets more than 40 deep"));
  Parse(absl::StrCat("# ", opening, "\n", R"(g (float x) => (float y) { y = Op<text = "\")", opening, R"(">(x) })"));
}

TEST_CASE("Fields are read as protobuf reads them") {
  const auto field = [](int number, const std::string& bytes) {
    return FieldHeader(number, std::ssize(bytes)) + bytes;
  };
  const auto read = [&](const std::string& attribute, const std::string& rest = "") {
    return ReadModelBytes(ByteTensor(field(7, field(1, field(5, attribute))) + rest)).status();
  };
  const std::string shape = "\x08\x80\x08\x10\x01";  // float[1024]
  const std::string tensor = field(5, shape + field(kRawData, std::string(4096, 'a')));
  CHECK(read(tensor) == absl::OkStatus());
  CHECK(read(tensor, "\x90\xf7\xd5\xed\x4f\x05") == absl::OkStatus());  // A tag of more than 32 bits.
  // A second message is merged into the first, and its data would win.
  for (const int size : {4, 4096}) {
    CHECK_THAT(std::string(read(tensor + field(5, field(kRawData, std::string(size, 'b')))).message()),
               ContainsSubstring("its data is given twice"));
  }
}

TEST_CASE("Names change only in a model that was edited") {
  const auto model = Parse(kBranches);
  const Node& first = *model->graph().nodes().begin();
  NameValuesAndNodes(*model);
  CHECK(Outline(model->graph()) == "y=If(c){o=Neg(x)}{o=Abs(x)}");
  CHECK(first.name.empty());

  MarkEdited(*model);
  NameValuesAndNodes(*model);
  CHECK(Outline(model->graph()) == "y=If(c){o=Neg(x)}{o_1=Abs(x)}");
  CHECK(first.Subgraphs()[1]->output_ports[0].name == "o_1");
  CHECK(first.name == "If_1");
}

TEST_CASE("A new name never takes one that is in use") {
  const auto model = Parse("g (float x) => (float y) { a = Neg(x)  b = Neg(a)  Neg_1 = Neg(b)  y = Neg(Neg_1) }");
  Node& first = *model->graph().nodes().begin();
  first.output()->name = "";
  first.next()->output()->name = "y";
  first.name = first.next()->name = "twin";
  MarkEdited(*model);
  NameValuesAndNodes(*model);
  CHECK(Outline(model->graph()) == "Neg_2=Neg(x) y_1=Neg(Neg_2) Neg_1=Neg(y_1) y=Neg(Neg_1)");
  CHECK(first.next()->name == "twin_1");
}

TEST_CASE("An output may be renamed to the name of an inner value") {
  const auto model = Parse("g (float x) => (float y) { a = Neg(x)  y = Abs(a) }");
  model->graph().output_ports[0].name = "a";
  NameValues(*model);
  CHECK(Outline(model->graph()) == "a_1=Neg(x) a=Abs(a_1)");
}

TEST_CASE("An output that cannot take its value's place gets an Identity") {
  const auto model = Parse(R"(g (float x, bool c) => (float p, float q, float r, float s, float x, float r, float y)
    <float w = {1}> {
    v = Neg(x)  p = Abs(x)  q = Abs(x)  r = Abs(x)  s = Abs(x)
    y = If(c) <then_branch = t () => (float x) {}, else_branch = e () => (float o, float o) { o = Neg(v) }> })");
  Graph& graph = model->graph();
  Value* v = (*graph.nodes().begin()).output();
  const std::array feeders = {graph.inputs()[0], graph.initializers()[0], v, v};
  for (size_t slot = 0; slot < feeders.size(); ++slot) {
    Value& old = *graph.outputs()[slot];
    old.ReplaceUsesWith(*feeders[slot]);
    graph.RemoveNode(*old.producer());
  }
  const std::string expected =
      "r=Neg(x) y=If(c){x_1=Identity(x)}{o=Neg(r) o_1=Identity(o)} p=Identity(x) q=Identity(w) s=Identity(r)";
  NameValues(*model);
  CHECK(Outline(graph) == expected);
  NameValues(*model);
  CHECK(Outline(graph) == expected);
}

TEST_CASE("Below IR 4 every initializer is written as an input of the main graph") {
  const auto model = Parse(kBranches, 3);
  Node& inner = *(*model->graph().nodes().begin()).Subgraphs()[0]->nodes().begin();
  inner.SetInput(0, &inner.graph().AddInitializer("k", Counting({2})));
  CHECK_THAT(Unwrap(PrintModelText(*model)), ContainsSubstring("g (float x, bool c, float[2] k)"));
}

TEST_CASE("Printed text parses back, and leaves large tensors out") {
  const auto model = Parse(R"(g (float[N] x) => (float[N] y)
    <float16[2] h = {15360, 48128}, int8[2] i = {-1, 1}, uint32 u = {4000000000}, string s = {"a"},
     float[2] f = {0.123456789, -1e30}, int4[3] n = {33, 15}> {
    y = Constant<value = float16[1] {15360}>() })");
  const auto again = Unwrap(ParseModelText(Unwrap(PrintModelText(*model))));
  for (size_t i = 0; i < 6; ++i) {
    CHECK(
        SameTensor(*model->graph().initializers()[i]->initializer(), *again->graph().initializers()[i]->initializer()));
  }
  CHECK(Unwrap(PrintModelText(*ModelHolding(Counting({10'000})))).size() < 500);
}

TEST_CASE("Weights stay in their file, and lazy ones are computed as they are written") {
  const TemporaryFolder folder;
  const TensorPtr weight = Counting({700, 900});
  Unwrap(WriteModel(*ModelHolding(weight), folder.path / "a.onnx"));
  const LoadedModel source = Unwrap(ReadModel(folder.path / "a.onnx"));
  CHECK(dynamic_cast<const SourceFile*>(FindOrigin(*WeightOf(source)).first));

  const Storage::Layout layout = GENERATE(Storage::Layout::kInline, Storage::Layout::kOneFile);
  for (const auto change : {+[](const TensorPtr& w) { return Transposed(w, {1, 0}); },
                            +[](const TensorPtr& w) { return Sliced(w, 0, 100, 300); },
                            +[](const TensorPtr& w) { return Sliced(w, 1, 5, 3); }}) {
    const auto model = ModelHolding(change(WeightOf(source)));
    model->storage.layout = layout;
    for (const ModelFile& file : Unwrap(WriteModel(*model, folder.path / "b.onnx"))) {
      CHECK(std::cmp_equal(fs::file_size(file.path), file.bytes));
    }
    CHECK(SameTensor(*WeightOf(Unwrap(ReadModel(folder.path / "b.onnx"))), *change(weight)));
  }
}

TEST_CASE("A model goes to bytes and back, and its tensors can be viewed wherever they lie") {
  const TemporaryFolder folder;
  const TensorPtr weight = Counting({600, 500});
  Unwrap(WriteModel(*ModelHolding(weight), folder.path / "m.onnx"));
  const LoadedModel from_file = Unwrap(ReadModel(folder.path / "m.onnx"));
  const TensorPtr serialized = Unwrap(SerializeModel(*from_file.model));
  CHECK(SameTensor(*serialized, *Unwrap(SourceFile::Open(folder.path / "m.onnx"))));
  const TensorPtr bytes = ByteTensor(Unwrap(ReadBytes(*serialized)));
  const LoadedModel from_bytes = Unwrap(ReadModelBytes(bytes));
  CHECK(FindOrigin(*WeightOf(from_bytes)).first == bytes.get());

  const TensorPtr& stored = WeightOf(from_file);
  for (const TensorPtr& tensor : {WeightOf(from_bytes), stored, Sliced(stored, 0, 3, 9), Transposed(stored, {1, 0})}) {
    CHECK(std::memcmp(Unwrap(ViewBytes(tensor)).get(), Unwrap(ReadBytes(*tensor)).data(), tensor->num_bytes()) == 0);
  }
  CHECK_THAT(std::string(ReadModelBytes(ByteTensor("")).status().message()), ContainsSubstring("is empty"));
  CHECK_THAT(std::string(SerializeModel(*ModelHolding(Expanded(Counting({1}), {1 << 29}))).status().message()),
             ContainsSubstring("Save it to a file"));
}

TEST_CASE("Weights may be given beside the model") {
  const TemporaryFolder folder;
  const auto model =
      Parse("g (float x, float[N] p) => (float y) <float w = {1}, float u = {1}> { y = Sum(x, p, w, u) }");
  Graph& graph = model->graph();
  graph.SetInitializer(*graph.initializers()[0], Counting({300}));
  model->storage.layout = Storage::Layout::kOneFile;
  fs::remove(Unwrap(WriteModel(*model, folder.path / "m.onnx")).back().path);
  std::string file = Unwrap(ReadBytes(*Unwrap(SourceFile::Open(folder.path / "m.onnx"))));
  file[file.find("\x0a\x01u") + 2] = 'v';  // The node now reads what nothing defines.

  Weights weights = {{"p", Counting({300}, 1)}, {"w", Counting({300}, 2)}, {"v", Counting({}, 3)}};
  const LoadedModel loaded = Unwrap(ReadModelBytes(ByteTensor(file), weights));
  CHECK(loaded.model->graph().inputs().size() == 1);
  for (const Value* input : (*loaded.model->graph().nodes().begin()).inputs().subspan(1)) {
    CHECK(input->constant() == weights.at(input->name));
  }

  const auto [name, dims, message] = GENERATE(table<std::string, Ints, std::string>({
      {"w", {3}, "is float[3], but the model declares float[300]"},
      {"p", {1, 1}, "another type or shape"},
      {"y", {}, "'y' is no input"},
      {"typo", {}, "'typo' is no input"},
  }));
  weights[name] = Counting(dims);
  CHECK_THAT(std::string(ReadModelBytes(ByteTensor(file), weights).status().message()), ContainsSubstring(message));
  CHECK_THAT(std::string(ReadModelBytes(ByteTensor(file)).status().message()), ContainsSubstring("is external"));
}

TEST_CASE("A source that changes after it was read fails the write") {
  const TemporaryFolder folder;
  const fs::path path = folder.path / "a.onnx";
  Unwrap(WriteModel(*ModelHolding(Counting({GENERATE(2'000, 100'000)})), path));
  const LoadedModel source = Unwrap(ReadModel(path));
  SECTION("shrunk") { fs::resize_file(path, 100); }
  SECTION("rewritten") { fs::last_write_time(path, fs::last_write_time(path) + std::chrono::seconds(1)); }
  CHECK_THAT(std::string(WriteModel(*source.model, folder.path / "out" / "b.onnx").status().message()),
             ContainsSubstring("a.onnx' changed"));
  CHECK(!fs::exists(folder.path / "out"));
}

TEST_CASE("A write cancelled at any report leaves nothing") {
  const TemporaryFolder folder;
  const auto model = ModelHolding(Counting({100'000}));
  model->storage.layout = Storage::Layout::kOneFile;
  const int allowed = GENERATE(0, 1, 2);  // The two files, and the report before the commit.
  int reports = 0;
  const auto progress = [&](int64_t /*done_bytes*/, int64_t /*total_bytes*/) { return reports++ < allowed; };
  CHECK(absl::IsCancelled(WriteModel(*model, folder.path / "a" / "b" / "m.onnx", {{}, progress}).status()));
  CHECK(fs::is_empty(folder.path));
}

TEST_CASE("A model whose data is missing can still be examined") {
  const TemporaryFolder folder;
  const auto model = ModelHolding(Counting({1'000}));
  model->storage.layout = Storage::Layout::kOneFile;
  fs::remove(Unwrap(WriteModel(*model, folder.path / "m.onnx")).back().path);
  std::vector<std::string> problems;
  const LoadedModel loaded = Unwrap(ReadModel(folder.path / "m.onnx", {&problems}));
  CHECK_THAT(absl::StrJoin(problems, "\n"), ContainsSubstring("'m.onnx_data' is missing"));
  CHECK(!ReadBytes(*WeightOf(loaded)).ok());
}

TEST_CASE("Writing a model that was examined despite a short data file fails") {
  const TemporaryFolder folder;
  const auto model = ModelHolding(Counting({1'000}));
  model->graph().AddInitializer("second", Counting({500}));
  model->storage.layout = Storage::Layout::kOneFile;
  fs::resize_file(Unwrap(WriteModel(*model, folder.path / "m.onnx")).back().path, 100);
  std::vector<std::string> problems;
  const LoadedModel loaded = Unwrap(ReadModel(folder.path / "m.onnx", {&problems}));
  CHECK(!WriteModel(*loaded.model, folder.path / "out.onnx").ok());
}

TEST_CASE("Nodes that share a name are renamed even in a copy, except constants") {
  const auto model = Parse(R"(g (float x) => (float y) {
    [k] a = Constant<value = float {1}>()  [k] b = Constant<value = float {2}>()  [n] c = Add(a, b)  [n] y = Add(c, x) })");
  NameValuesAndNodes(*model);
  std::string names;
  for (const Node& node : model->graph().nodes()) absl::StrAppend(&names, node.name, " ");
  CHECK(names == "k k n n_1 ");
}

TEST_CASE("Shards keep their number, whatever the sizes of the tensors") {
  const auto [sizes, files] = GENERATE(table<Ints, Ints>({
      {{500, 500, 500, 500, 500, 500}, {0, 0, 1, 1, 2, 2}},
      {{90'000, 500, 500, 500}, {0, 1, 2, 2}},
      {{500, 500, 500, 90'000}, {0, 0, 1, 2}},
      {{500, 500}, {0, 1}},
  }));
  std::vector<StoredTensor> tensors;
  for (const int64_t size : sizes) tensors.push_back({Counting({size}, static_cast<double>(tensors.size()))});
  Ints planned;
  const Storage storage = {.layout = Storage::Layout::kShards, .shard_count = 3};
  for (const auto& placement : PlanDataLayout(tensors, storage, true).placements) planned.push_back(placement->file);
  CHECK(planned == files);
}

TEST_CASE("A damaged file is refused by name, or else can be written again") {
  const TemporaryFolder folder;
  const fs::path path = folder.path / "m.onnx";
  const auto model = Parse(kBranches);
  model->graph().AddInitializer("w", TensorFromBytes(DType::kUint8, {4'096}, std::string(4'096, 'w')));
  Unwrap(WriteModel(*model, path));
  const std::string whole = Unwrap(ReadBytes(*Unwrap(SourceFile::Open(path))));
  const auto accepts = [&](const std::string& bytes) {
    fs::remove(path);
    std::ofstream(path) << bytes;
    const absl::StatusOr<LoadedModel> loaded = ReadModel(path);
    if (!loaded.ok()) CHECK_THAT(std::string(loaded.status().message()), ContainsSubstring("m.onnx"));
    if (!loaded.ok()) return false;
    Unwrap(WriteModel(*loaded->model, folder.path / "again.onnx"));
    Unwrap(ReadModel(folder.path / "again.onnx"));
    return fs::remove(folder.path / "again.onnx");
  };
  for (size_t at = 0; at < whole.size(); ++at) {
    if (whole[at] == 'w' && at % 100 != 0) continue;
    INFO("at byte " << at);
    CHECK(!accepts(whole.substr(0, at)));
    std::string flipped = whole;
    flipped[at] = static_cast<char>(flipped[at] ^ (1 << at % 8));
    accepts(flipped);
  }
}

}  // namespace
}  // namespace ortopt
