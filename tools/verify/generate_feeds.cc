// Each dynamic dimension gets a role from its place, and a size from each of a few profiles. Where inference shows that
// those sizes contradict the graph, a small search mends them. The runtime has the last word on what a model accepts.
#include <algorithm>
#include <map>
#include <random>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/infer.h"
#include "tools/verify/feeds.h"

namespace ortopt {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 27;
constexpr int kMaxTrials = 96;  // Inferences for each profile.

enum class Role { kBatch, kSequence, kPast, kMask, kImage, kOther };

struct Profile {
  int64_t batch, sequence, past, image;
  int64_t step = 0;  // Between the lengths of different sequences, such as an encoder's and a decoder's.
};

// A prompt after a past, one new token, a first prompt twice, and all sizes alike.
constexpr Profile kProfiles[] = {{2, 5, 3, 64}, {1, 1, 4, 32}, {3, 4, 0, 96}, {1, 7, 0, 64, 2}, {2, 2, 2, 32}};

bool NameHas(const Value& value, std::string_view word) { return absl::StrContainsIgnoreCase(value.name, word); }

// The uses of a value, and of the values that only hold its elements in another shape or type.
std::vector<Use> UsesThroughViews(const Value& value) {
  constexpr std::string_view kViews[] = {"Cast",  "Expand",  "Flatten",   "Identity", "Reshape",
                                         "Slice", "Squeeze", "Transpose", "Unsqueeze"};
  std::vector<Use> uses(value.uses().begin(), value.uses().end());
  for (size_t i = 0; i < uses.size(); ++i) {
    const Node& node = *uses[i].node;
    if (uses[i].slot != 0 || std::ranges::count(kViews, node.op().name) == 0 || !node.output()) continue;
    uses.insert(uses.end(), node.output()->uses().begin(), node.output()->uses().end());
  }
  return uses;
}

// The number of rows of the smallest table that the value indexes.
std::optional<int64_t> TableSize(const Value& value) {
  std::optional<int64_t> size;
  for (const Use& use : UsesThroughViews(value)) {
    const Node& node = *use.node;
    const Value* table = nullptr;
    int64_t axis = 0;
    if (use.slot == 1 && (node.Is("Gather") || node.Is("com.microsoft.GatherBlockQuantized"))) {
      table = node.input(0);
      axis = node.GetInt(node.Is("Gather") ? "axis" : "gather_axis").value_or(0);
    } else if (use.slot == 0 && node.Is("com.microsoft.EmbedLayerNormalization")) {
      table = node.input(2);
    }
    const std::optional<int> index = table && table->rank() ? NormalizeAxis(axis, *table->rank()) : std::nullopt;
    const int64_t rows = index ? (*table->shape())[*index].constant().value_or(0) : 0;
    if (rows > 0) size = std::min(size.value_or(rows), rows);
  }
  return size;
}

Role RoleOf(const Value& input, int axis, int rank) {
  if (axis == 0) return Role::kBatch;
  if (NameHas(input, "mask") && axis == rank - 1) return Role::kMask;
  const bool convolved =
      std::ranges::any_of(UsesThroughViews(input), [](const Use& use) { return use.node->Is("Conv"); });
  if (axis >= 2 && (convolved || NameHas(input, "pixel") || NameHas(input, "image"))) return Role::kImage;
  if (rank >= 4 && axis == rank - 2) return Role::kPast;
  return axis == 1 && rank <= 3 ? Role::kSequence : Role::kOther;
}

// Chooses the shapes of the inputs.
class Sizer {
 public:
  Sizer(Model& model, const Model& result) : model_(model), inputs_(RequiredInputs(model)) {
    absl::flat_hash_map<std::string_view, const Value*> twins;
    for (const Value* input : result.graph().inputs()) twins[input->name] = input;
    absl::flat_hash_map<Dim, int> variable_of;
    for (const Value* input : inputs_) {
      const Shape shape = input->shape().value_or(Shape{2, 3});
      const Value* twin = twins[input->name];
      std::vector<int>& axes = axes_.emplace_back();
      for (int axis = 0; axis < std::ssize(shape); ++axis) {
        const auto [entry, is_new] = variable_of.try_emplace(shape[axis], variables_.size());
        axes.push_back(entry->second);
        if (is_new) {
          const Atom* atom = shape[axis].atom();
          variables_.push_back({atom && !atom->name.empty() ? atom->name : absl::StrCat(input->name, ":", axis),
                                RoleOf(*input, axis, static_cast<int>(shape.size())), shape[axis].constant()});
        }
        Variable& variable = variables_[entry->second];
        // A mask that shares its length with the tokens has no past in it.
        if (variable.role == Role::kMask) variable.role = RoleOf(*input, axis, static_cast<int>(shape.size()));
        if (!variable.fixed && twin && twin->rank() == std::ssize(shape)) {
          variable.fixed = (*twin->shape())[axis].constant();
        }
      }
    }
    for (int i = 0; i < std::ssize(variables_); ++i) {
      if (!variables_[i].fixed) by_role_[variables_[i].role].push_back(i);
    }
  }

  const std::vector<Value*>& inputs() const { return inputs_; }

  // `flag` is the value of each input that is one boolean.
  void Choose(const Profile& profile, bool flag) {
    flag_ = flag;
    const int64_t past = by_role_.contains(Role::kPast) ? profile.past : 0;
    const int64_t by_role[] = {profile.batch,           profile.sequence, past,
                               past + profile.sequence, profile.image,    profile.sequence};
    sizes_.clear();
    for (const Variable& variable : variables_) {
      sizes_.push_back(variable.fixed.value_or(by_role[static_cast<int>(variable.role)]));
    }
    if (const auto sequences = by_role_.find(Role::kSequence); sequences != by_role_.end()) {
      for (int64_t i = 0; i < std::ssize(sequences->second); ++i) sizes_[sequences->second[i]] += i % 2 * profile.step;
    }
    trials_ = 0;
    for (Verdict verdict = Try(); verdict.contradicted && Improve(verdict);) continue;
  }

  Ints ShapeOf(size_t input) const {
    Ints dims;
    for (const int variable : axes_[input]) dims.push_back(sizes_[variable]);
    return dims;
  }

  std::string Label() const {
    constexpr size_t kMaxNamed = 6;
    std::vector<std::string> parts;
    for (size_t i = 0; i < variables_.size() && parts.size() < kMaxNamed; ++i) {
      if (!variables_[i].fixed) parts.push_back(absl::StrCat(variables_[i].name, "=", sizes_[i]));
    }
    return absl::StrJoin(parts, ", ");
  }

 private:
  struct Variable {
    std::string name;
    Role role;
    std::optional<int64_t> fixed;
  };

  struct Verdict {
    int64_t nodes_passed = 0;
    bool contradicted = false;
    Ints hints;  // The sizes at the node that was contradicted.
  };

  Verdict Try() {
    ++trials_;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      Declaration declared{inputs_[i]->dtype(), std::vector<DeclaredDim>()};
      for (const int64_t size : ShapeOf(i)) declared.shape->push_back({size});
      inputs_[i]->declared = std::make_shared<Declaration>(std::move(declared));
    }
    InferModel(model_);
    Verdict verdict;
    Walk(model_.graph(), verdict);
    return verdict;
  }

  void Walk(const Graph& graph, Verdict& verdict) const {
    for (const Node& node : graph.nodes()) {
      if (verdict.contradicted) return;
      if (node.op().name == "If" && node.input(0) && node.input(0)->is_input()) {
        if (Graph* const* branch = node.Get<Graph*>(flag_ ? "then_branch" : "else_branch")) Walk(**branch, verdict);
        continue;
      }
      verdict.contradicted = node.defective;
      verdict.nodes_passed += !node.defective;
      for (const Value* input : node.defective ? node.inputs() : std::span<Value* const>()) {
        for (const Dim& dim : input && input->shape() ? *input->shape() : Shape()) {
          if (dim.constant() > 0) verdict.hints.insert(verdict.hints.end(), {*dim.constant(), *dim.constant() * 2});
        }
      }
    }
  }

  // Gives all variables of a role, or else one variable, a size that lets inference get further.
  bool Improve(Verdict& verdict) {
    std::vector<std::vector<int>> groups;
    for (const auto& [role, group] : by_role_) groups.insert(groups.begin(), group);
    for (const auto& [role, group] : by_role_) {
      for (size_t i = 0; group.size() > 1 && i < group.size(); ++i) groups.push_back({group[i]});
    }
    Ints candidates = verdict.hints;
    for (const std::vector<int>& group : groups) candidates.push_back(sizes_[group[0]]);
    candidates.insert(candidates.end(), {1, 224, 256, 384});
    const Ints start = sizes_;
    Ints best = start;
    for (const std::vector<int>& group : groups) {
      absl::flat_hash_set<int64_t> tried = {start[group[0]]};
      for (const int64_t size : candidates) {
        if (!verdict.contradicted || trials_ >= kMaxTrials || !tried.insert(size).second) continue;
        sizes_ = start;
        for (const int variable : group) sizes_[variable] = size;
        if (Verdict other = Try(); other.nodes_passed > verdict.nodes_passed) verdict = other, best = sizes_;
      }
    }
    sizes_ = best;
    return best != start;
  }

  Model& model_;
  std::vector<Value*> inputs_;
  std::vector<Variable> variables_;
  std::vector<std::vector<int>> axes_;        // For each input, the variable of each axis.
  std::map<Role, std::vector<int>> by_role_;  // Those that are not fixed.
  Ints sizes_;
  bool flag_ = false;
  int trials_ = 0;
};

// Fills the inputs of one feed.
class Filler {
 public:
  Filler(const Sizer& sizer, bool flag, std::mt19937& random) : flag_(flag), random_(random) {
    for (size_t i = 0; i < sizer.inputs().size(); ++i) {
      const Value& input = *sizer.inputs()[i];
      const Ints dims = sizer.ShapeOf(i);
      if (dims.size() != 2 || IsFloat(input.dtype())) continue;
      int64_t& length = NameHas(input, "mask") ? mask_length_ : num_tokens_;
      if (length == 0) length = dims[1];
    }
  }

  TensorPtr Fill(const Value& input, const Ints& dims, int64_t count) {
    if (input.dtype() == DType::kString) return TensorFromStrings(dims, std::vector<std::string>(count, "text"));
    if (NameHas(input, "mask")) return Mask(input.dtype(), dims, count);
    if (!IsFloat(input.dtype())) return TensorFromInts(input.dtype(), dims, Integers(input, dims, count));
    // A few numbers are usually rates or scales, which must be positive.
    const bool positive = dims.size() <= 1 && count <= 4;
    std::vector<double> values(count);
    for (double& value : values) value = positive ? 0.5 + Uniform() : 2 * (Uniform() + Uniform() - 1);
    return TensorFromDoubles(input.dtype(), dims, values);
  }

 private:
  double Uniform() { return static_cast<double>(random_()) * 0x1p-32; }
  int64_t past() const { return num_tokens_ > 0 ? std::max<int64_t>(mask_length_ - num_tokens_, 0) : 0; }

  // The first row of a batch has one place of padding. It is on the left only after a past, so that each query has a
  // key.
  TensorPtr Mask(DType dtype, const Ints& dims, int64_t count) const {
    Ints values(count, 1);
    if (dims.size() == 2 && dims[0] > 1 && dims[1] > 1) values[past() > 0 ? 0 : dims[1] - 1] = 0;
    return TensorFromInts(dtype, dims, values);
  }

  Ints Integers(const Value& input, const Ints& dims, int64_t count) {
    Ints values(count);
    const std::optional<int64_t> rows = TableSize(input);
    for (int64_t i = 0; i < count; ++i) {
      const auto draw = [&](int64_t limit) { return static_cast<int64_t>(Uniform() * static_cast<double>(limit)); };
      if (input.dtype() == DType::kBool) {
        values[i] = count == 1 ? flag_ : draw(2);
      } else if (NameHas(input, "position") && !dims.empty()) {
        values[i] = past() + i % dims.back();
      } else if (rows) {
        values[i] = draw(*rows);
      } else if (NameHas(input, "length") && num_tokens_ > 0) {
        values[i] = num_tokens_;
      } else {
        values[i] = BitWidth(input.dtype()) == 8 ? draw(128) : dims.size() <= 1 && count <= 4 ? 1 + draw(2) : draw(2);
      }
    }
    return values;
  }

  bool flag_;
  std::mt19937& random_;
  int64_t num_tokens_ = 0;
  int64_t mask_length_ = 0;
};

absl::Status CannotGenerate(const Value& input, std::string_view why) {
  return absl::UnimplementedError(
      absl::StrCat("cannot generate the input '", input.name, "', ", why, "; see --inputs"));
}

}  // namespace

absl::StatusOr<std::vector<Feed>> GenerateFeeds(Model& source, const Model& result) {
  std::vector<std::string> flags;
  for (const Value* input : RequiredInputs(source)) {
    const DType dtype = input->dtype();
    if (!IsFloat(dtype) && !IsInteger(dtype) && dtype != DType::kBool && dtype != DType::kString) {
      return CannotGenerate(*input, "which is no tensor of plain numbers, booleans or strings");
    }
    if (dtype == DType::kBool && input->shape() && ElementCount(*input->shape()) == 1) flags.push_back(input->name);
  }
  Sizer sizer(source, result);
  std::mt19937 random;
  std::vector<Feed> feeds;
  std::map<std::string, int> times_used;
  for (const Profile& profile : kProfiles) {
    for (const bool flag : {true, false}) {
      if (!flag && flags.empty()) continue;
      sizer.Choose(profile, flag);
      Feed feed{sizer.Label()};
      for (const std::string& name : flags) {
        absl::StrAppend(&feed.label, feed.label.empty() ? "" : ", ", name, flag ? "=true" : "=false");
      }
      if (++times_used[feed.label] > 2) continue;
      feed.label =
          absl::StrCat("generated inputs ", feeds.size() + 1, feed.label.empty() ? "" : " (" + feed.label + ")");
      Filler filler(sizer, flag, random);
      for (size_t i = 0; i < sizer.inputs().size(); ++i) {
        const Value& input = *sizer.inputs()[i];
        const std::optional<int64_t> count = CountElements(sizer.ShapeOf(i));
        if (count && *count <= kMaxElements) feed.tensors[input.name] = filler.Fill(input, sizer.ShapeOf(i), *count);
        if (!feed.tensors.contains(input.name)) return CannotGenerate(input, "which is too large");
      }
      feeds.push_back(std::move(feed));
    }
  }
  return feeds;
}

}  // namespace ortopt
