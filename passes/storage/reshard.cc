// Chooses where the weights go. The pass only records the choice; the writer applies it.
#include <optional>

#include "absl/strings/str_cat.h"
#include "graph/model.h"
#include "passes/registry.h"

namespace ortopt {
namespace {

using Layout = Storage::Layout;

// The most that browsers and protobuf take in one piece, rounded down.
constexpr int64_t kDefaultShardBytes = 2'000'000'000;

struct ReshardOptions {
  std::optional<Layout> layout;
  std::optional<ByteSize> max_shard_size;
  ByteSize size_threshold = {Storage().min_external_bytes};

  static void Describe(OptionTable<ReshardOptions>& table) {
    table.AddEnum("layout", &ReshardOptions::layout,
                  {{"inline", Layout::kInline},
                   {"one-file", Layout::kOneFile},
                   {"shards", Layout::kShards},
                   {"file-per-tensor", Layout::kFilePerTensor}},
                  "Where the weights go. Without it, they go to shards if max_shard_size is given, and otherwise to "
                  "one data file. A model that would pass 2 GiB inline gets one data file.");
    table
        .Add("max_shard_size", &ReshardOptions::max_shard_size,
             "The largest size of a shard; 2GB if only the layout is given. A larger tensor gets a shard to itself.")
        .AtLeast(1);
    table.Add("size_threshold", &ReshardOptions::size_threshold, "Smaller tensors stay in the model file.").AtLeast(0);
  }

  absl::Status Check() const {
    if (!max_shard_size || layout.value_or(Layout::kShards) == Layout::kShards) return absl::OkStatus();
    return absl::InvalidArgumentError("'max_shard_size' goes only with the layout 'shards'. Remove one of the two");
  }
};

void NoteOversizedTensors(Model& model, PassReport& report) {
  int count = 0;
  const Value* first = nullptr;
  ForEachGraph(model.graph(), [&](Graph& graph) {
    for (const Value* value : graph.initializers()) {
      const int64_t size = value->initializer() ? value->initializer()->num_bytes() : 0;
      if (size <= model.storage.max_shard_bytes || size < model.storage.min_external_bytes) continue;
      if (count++ == 0) first = value;
    }
  });
  if (count == 0) return;
  report.notes.push_back(absl::StrCat("ONNX cannot split a tensor, so '", first->name, "'",
                                      count > 1 ? absl::StrCat(" and ", count - 1, " more each get") : " gets",
                                      " a shard larger than max_shard_size"));
}

struct Reshard {
  using Options = ReshardOptions;
  static constexpr std::string_view kName = "reshard";
  static constexpr std::string_view kSummary =
      "Store the weights inline, in one data file, in shards, or in a file for each tensor.";

  static absl::Status Run(Model& model, const Options& options, PassContext& context) {
    model.storage = {.layout = options.layout.value_or(options.max_shard_size ? Layout::kShards : Layout::kOneFile),
                     .min_external_bytes = options.size_threshold.bytes};
    if (model.storage.layout != Layout::kShards) return absl::OkStatus();
    model.storage.max_shard_bytes = options.max_shard_size.value_or(ByteSize{kDefaultShardBytes}).bytes;
    NoteOversizedTensors(model, context.report);
    return absl::OkStatus();
  }
};

}  // namespace

void AddStoragePasses(Registry& registry) { registry.Add<Reshard>(); }

}  // namespace ortopt
