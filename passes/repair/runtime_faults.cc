#include "passes/repair/runtime_faults.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "graph/infer.h"
#include "graph/tensor_ops.h"
#include "passes/dead_code.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/repair/opset_changes.h"
#include "passes/rewriter.h"
#include "passes/runtime/kernels.h"
#include "passes/shape_builder.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

// A scale that is an input can be declared with any size.
constexpr int64_t kMaxZeros = 1 << 24;

bool Includes(const Target& target, Releases releases) { return !(target.runtimes().releases & releases).empty(); }

bool IsMatMul(const Node* node) { return node && (node->Is("MatMul") || node->Is("com.microsoft.FusedMatMul")); }

// On loading, the runtime folds a factor of one element into the MatMul beside it, even if the factor raises the rank.
// An Unsqueeze raises it first.
Outcome RaiseRankBeforeScaling(Node& node, Rewriter& rw) {
  for (int slot = 0; slot < 2; ++slot) {
    Value* data = node.input(slot);
    const Value* factor = node.input(1 - slot);
    if (!data->shape() || factor->rank() <= data->rank() || !SingleNumber(factor)) continue;
    if (!IsMatMul(data->producer()) && std::ranges::none_of(node.output()->uses(), IsMatMul, &Use::node)) continue;
    Value* raised = rw.Add("Unsqueeze", {data}, {{"axes", ConsecutiveAxes(*factor->rank() - *data->rank())}});
    return rw.ReplaceNode(node, rw.AddCopy(node, InputsWith(node, slot, raised)));
  }
  return Outcome::kNoMatch;
}

// The optimizer of older releases reads a layer norm's bias without checking that it has one, and can crash.
Outcome AddZeroBias(Node& norm, Rewriter& rw) {
  const Value& scale = *norm.input(1);
  const std::optional<Ints> dims = scale.shape() ? ConstantInts(*scale.shape()) : std::nullopt;
  if (norm.input(2) || !Includes(rw.target(), Releases::Before(20))) return Outcome::kNoMatch;
  if (!dims || !IsFloat(scale.dtype()) || CountElements(*dims).value_or(INT64_MAX) > kMaxZeros) {
    return Outcome::kNoMatch;
  }
  norm.SetInput(2, rw.Constant(FilledTensor(scale.dtype(), *dims, 0)));
  return Outcome::kRewritten;
}

// The runtime lets a PRelu's slope enlarge its input, which ONNX forbids, and then infers the wrong shape for it.
Outcome SpellOutEnlargingPRelu(Node& prelu, Rewriter& rw) {
  Value* x = prelu.input(0);
  if (!x->shape() || !prelu.output()->shape()) return Outcome::kNoMatch;
  const auto stays = [](Dim before, Dim after) { return before != 1 || after == 1; };
  if (std::ranges::equal(*x->shape(), *prelu.output()->shape(), stays)) return Outcome::kNoMatch;
  Value* is_negative = rw.Add("Less", {x, rw.Scalar(x->dtype(), 0)});
  Value* result = rw.Add("Where", {is_negative, rw.Add("Mul", {x, prelu.input(1)}), x});
  return rw.Replace(prelu.output(), result, SameShape::kByConstruction);
}

// The optimizer takes an empty constant for a neutral element, and drops the node. The result is empty, so any operator
// that broadcasts gives it.
Outcome KeepEmptyOperand(Node& node, Rewriter& rw) {
  const auto is_empty = [](const Value* input) { return input->constant() && input->constant()->num_elements() == 0; };
  if (std::ranges::none_of(node.inputs(), is_empty)) return Outcome::kNoMatch;
  return rw.Replace(node.output(), rw.Add("Max", InputsOf(node)), SameShape::kByConstruction);
}

// 1.16 removes a Cast back to an earlier type, and overlooks the subgraphs that read it. They read a Reshape instead.
Outcome ShieldCapturedCast(Node& cast, Rewriter& rw) {
  const Node* first = ProducedBy(cast.input(0), "Cast");
  Value* result = cast.output();
  if (!first || first->input(0)->dtype() != result->dtype() || !Includes(rw.target(), Releases::Before(17))) {
    return Outcome::kNoMatch;
  }
  std::vector<Use> captures(result->uses().begin(), result->uses().end());
  std::erase_if(captures, [&](const Use& use) { return &use.node->graph() == &cast.graph(); });
  if (captures.empty()) return Outcome::kNoMatch;
  rw.InsertBefore(*cast.next());
  Value* copy = rw.Add("Reshape", {result, rw.Add("Shape", {result})});
  Outcome outcome = Outcome::kNoMatch;
  for (const Use& use : captures) outcome = rw.ReplaceInput(*use.node, use.slot, copy, SameShape::kByConstruction);
  return outcome;
}

// Older releases fuse a Transpose into a MatMul of doubles, even through a Cast, and then have no kernel for it.
bool WouldFuseWithoutKernel(const Value* operand, const Target& target) {
  if (operand->dtype() != DType::kDouble || !target.includes_cpu()) return false;
  const Node* cast = ProducedBy(operand, "Cast");
  const Op& fused = operand->graph().model().FindOp("com.microsoft.FusedMatMul");
  return ProducedBy(cast ? cast->input(0) : operand, "Transpose") &&
         Includes(target, Releases::All() - HasCpuKernel(fused, DType::kDouble));
}

// Several releases crash on fusing a float16 Transpose of batch axes, which fp16 can leave.
bool WouldCrashOnFusing(const Value* operand, const Target& target) {
  const Node* transpose = operand->dtype() == DType::kFloat16 ? ProducedBy(operand, "Transpose") : nullptr;
  const Ints perm = transpose ? transpose->GetInts("perm").value_or(Ints()) : Ints();
  return target.includes_cpu() && perm.size() >= 3 && perm.back() == std::ssize(perm) - 1 && perm.end()[-2] == 0;
}

bool NeedsHiding(const Value* operand, const Target& target) {
  return WouldFuseWithoutKernel(operand, target) || WouldCrashOnFusing(operand, target);
}

Outcome HideTranspose(Node& matmul, Rewriter& rw) {
  Outcome outcome = Outcome::kNoMatch;
  for (int slot = 0; slot < 2; ++slot) {
    if (!NeedsHiding(matmul.input(slot), rw.target())) continue;
    outcome = rw.ReplaceInput(matmul, slot, rw.Add("Sum", {matmul.input(slot)}), SameShape::kByConstruction);
  }
  return outcome;
}

// They do the same to x * Sigmoid(x) of doubles.
Outcome HideSigmoid(Node& product, Rewriter& rw) {
  if (product.output()->dtype() != DType::kDouble || !rw.target().includes_cpu()) return Outcome::kNoMatch;
  for (int slot = 0; slot < 2; ++slot) {
    if (!SolelyProducedBy(product.input(slot), "Sigmoid")) continue;
    return rw.ReplaceInput(product, slot, rw.Add("Sum", {product.input(slot)}), SameShape::kByConstruction);
  }
  return Outcome::kNoMatch;
}

// It takes the square root of a mean of squares for part of a norm, even if the mean drops its axes.
Outcome HideMeanFromNorm(Node& mean, Rewriter& rw) {
  Node* sum = SoleReader(mean.output());
  const Node* root = sum && sum->Is("Add") ? SoleReader(sum->output()) : nullptr;
  const Node* quotient = root && root->Is("Sqrt") ? SoleReader(root->output()) : nullptr;
  if (mean.GetInt("keepdims") != 0 || !quotient || !(quotient->Is("Div") || quotient->Is("Reciprocal"))) {
    return Outcome::kNoMatch;
  }
  rw.InsertBefore(*sum);
  return rw.ReplaceInput(*sum, mean.output()->uses()[0].slot, rw.Add("Sum", {mean.output()}),
                         SameShape::kByConstruction);
}

// Its fusion of a Relu into a Clip fails for doubles and integers.
Outcome KeepReluFromClip(Node& clip, Rewriter& rw) {
  const Node* relu = ProducedBy(clip.input(0), "Relu");
  const DType dtype = clip.input(0)->dtype();
  if (!relu || !clip.input(1) || !(dtype == DType::kDouble || IsInteger(dtype))) return Outcome::kNoMatch;
  return rw.ReplaceInput(clip, 0, rw.Add("Clip", {relu->input(0), rw.Scalar(dtype, 0)}), SameShape::kByConstruction);
}

// Up to 1.31, a Split by num_outputs fails if the axis has fewer elements than that. Where the target was not named,
// the source does too.
Outcome SplitShortAxisBySizes(Node& split, Rewriter& rw) {
  const Target& target = rw.target();
  if (!split.Has("num_outputs") || target.is_auto() || target.standard_only() ||
      !Includes(target, Releases::Before(32))) {
    return Outcome::kNoMatch;
  }
  const std::optional<Shape>& shape = split.input(0)->shape();
  const std::optional<int> axis = NormalizeAxis(split.GetInt("axis").value_or(0), split.input(0)->rank().value_or(0));
  if (axis && (*shape)[*axis].lower_bound() >= std::ssize(split.outputs())) return Outcome::kNoMatch;
  const Lowering by_sizes = FindOpsetChange("Split", 18, OpsetChange::Direction::kDown)->prepare;
  return Builder(rw.model()).Lower(split, by_sizes).value_or(false) ? Outcome::kRewritten : Outcome::kNoMatch;
}

// Up to 1.19, a Min or Max of float16 writes past the end of its result if it broadcasts along only some axes.
Outcome WidenBroadcastingExtreme(Node& node, Rewriter& rw) {
  Value* result = node.output();
  const auto is_plain = [&](const Value* input) {
    return HaveSameShape(input, result) || (input->shape() && ElementCount(*input->shape()) == 1);
  };
  if (result->dtype() != DType::kFloat16 || node.inputs().size() < 2 || std::ranges::all_of(node.inputs(), is_plain) ||
      !rw.target().includes_cpu() || !Includes(rw.target(), Releases::Before(20))) {
    return Outcome::kNoMatch;
  }
  const bool has_scalar = std::ranges::any_of(node.inputs(), [](const Value* input) { return input->rank() == 0; });
  if (has_scalar && node.inputs().size() == 2) return Outcome::kNoMatch;
  Values inputs = InputsOf(node);
  for (Value*& input : inputs) {
    input = input->constant() ? rw.Constant(Converted(input->constant(), DType::kFloat))
                              : AddCast(input, DType::kFloat, rw);
  }
  Value* wide = rw.AddCopy(node, std::move(inputs)).output();
  return rw.Replace(result, AddCast(wide, DType::kFloat16, rw), SameShape::kByConstruction);
}

// The Gather of `Unsqueeze(Gather(Shape(x), axis))`, which in a Reshape's target the runtime turns into a 0.
const Node* GatherOfSize(const Value* piece, int64_t axis) {
  const Node* unsqueeze = ProducedBy(piece, "Unsqueeze");
  const Node* gather = unsqueeze ? ProducedBy(unsqueeze->input(0), "Gather") : nullptr;
  return gather && ProducedBy(gather->input(0), "Shape") && SingleNumber(gather->input(1)) == axis ? gather : nullptr;
}

// The runtime writes -1 for the only size of a Reshape's target that it cannot make a constant. That fails if a copied
// size is 0. So a copied size is computed too, and it leaves both alone.
Outcome ComputeCopiedSize(Node& reshape, Rewriter& rw) {
  const Node* concat = ProducedBy(reshape.input(1), "Concat");
  Value* data = reshape.input(0);
  if (!concat || reshape.GetInt("allowzero") > 0) return Outcome::kNoMatch;
  ShapeBuilder shapes(rw);
  const auto may_be_zero = [&](int64_t axis) {
    return !(axis < data->rank() && shapes.IsNonZero((*data->shape())[axis]));
  };
  struct Copied {
    int piece;
    int64_t index;  // Within the piece.
    int64_t axis;
  };
  std::optional<Copied> copied;
  int num_computed = 0;
  int64_t axis = 0;
  for (int piece = 0; piece < std::ssize(concat->inputs()); ++piece) {
    const Value* part = concat->input(piece);
    if (!part->constant() && part->shape() != Shape{1}) return Outcome::kNoMatch;
    const Ints numbers =
        part->constant() ? ReadInts(*part->constant()).value_or(Ints{-1}) : Ints{GatherOfSize(part, axis) ? 0 : -1};
    for (int64_t index = 0; index < std::ssize(numbers); ++index, ++axis) {
      if (numbers[index] == -1) num_computed += part->constant() ? 2 : 1;
      if (numbers[index] == 0 && !copied && may_be_zero(axis)) copied = {piece, index, axis};
    }
  }
  if (num_computed != 1 || !copied) return Outcome::kNoMatch;

  Values parts = InputsOf(*concat);
  const Node* gather = GatherOfSize(parts[copied->piece], copied->axis);
  shapes.AddSource(*data);
  // A Gather may measure another tensor than the one that is reshaped.
  Value* size = !gather && copied->axis < data->rank() ? shapes.List({{(*data->shape())[copied->axis]}}) : nullptr;
  if (!size || size->constant() || GatherOfSize(size, copied->axis)) {
    size = rw.Add("Gather", {gather ? gather->input(0) : rw.Add("Shape", {data}), rw.IntList({copied->axis})});
  }
  Values pieces = {size};
  if (!gather) {
    const Ints numbers = ReadInts(*parts[copied->piece]->constant()).value_or(Ints{0});
    const auto at = numbers.begin() + copied->index;
    if (at != numbers.begin()) pieces.insert(pieces.begin(), rw.IntList({numbers.begin(), at}));
    if (at + 1 != numbers.end()) pieces.push_back(rw.IntList({at + 1, numbers.end()}));
  }
  parts.insert(parts.erase(parts.begin() + copied->piece), pieces.begin(), pieces.end());
  return rw.ReplaceInput(reshape, 1, rw.AddCopy(*concat, std::move(parts)).output());
}

// The runtime puts a QuantizeLinear and a DequantizeLinear after each of these that follows a DequantizeLinear.
constexpr auto kPassingQuantizationOn =
    std::to_array<std::string_view>({"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"});

bool PassesQuantizationOn(const Node& node) {
  return node.understood() && node.outputs().size() == 1 &&
         std::ranges::count(kPassingQuantizationOn, node.op().name) > 0;
}

// The values that reach a subgraph through such nodes.
struct Captured {
  explicit Captured(Model& model) {
    ForEachGraph(model.graph(), [&](Graph& graph) {
      for (const Node* node = graph.sink().previous(); node; node = node->previous()) {
        if (!PassesQuantizationOn(*node) || !node->output()) continue;
        const auto captures = [&](const Use& use) {
          return &use.node->graph() != &graph || (use.slot == 0 && values.contains(use.node->output()));
        };
        if (std::ranges::any_of(node->output()->uses(), captures)) values.insert(node->output());
      }
    });
  }
  absl::flat_hash_set<const Value*> values;
};

// That crashes where a subgraph reads the result, and gives a pair of int8 that does not load from opset 21 on, or
// without a zero point. With the DequantizeLinear last, it has nothing to add.
Outcome DequantizeLast(Node& move, Rewriter& rw) {
  const Node* dequantize = ProducedBy(move.input(0), "DequantizeLinear");
  const std::optional<double> scale = dequantize ? SingleNumber(dequantize->input(1)) : std::nullopt;
  if (!scale || !PassesQuantizationOn(move) || (move.Is("MaxPool") && *scale <= 0)) return Outcome::kNoMatch;
  if (&dequantize->graph() != &move.graph() || dequantize->GetInt("block_size") > 0) return Outcome::kNoMatch;
  const auto quantizes = [](const Use& use) { return use.node->Is("QuantizeLinear"); };
  const bool mistyped = dequantize->input(0)->dtype() == DType::kInt8 &&
                        (rw.model().opset() >= 21 || !dequantize->input(2)) &&
                        !std::ranges::all_of(move.output()->uses(), quantizes);
  if (!mistyped && !rw.Shared<Captured>().values.contains(move.output())) return Outcome::kNoMatch;
  Values moved = InputsOf(move);
  Values operands = InputsOf(*dequantize);
  moved[0] = operands[0];
  operands[0] = rw.AddCopy(move, std::move(moved)).output();
  return rw.ReplaceNode(move, rw.AddCopy(*dequantize, std::move(operands)), SameShape::kByConstruction);
}

bool IsProduct(const Node* node) { return node && (node->Is("MatMul") || node->Is("Gemm")); }

// The constant matrix that the node dequantizes, or null.
TensorPtr QuantizedMatrix(const Node& node) {
  return node.Is("DequantizeLinear") && node.input(0)->rank() == 2 ? node.input(0)->constant() : nullptr;
}

// Whether the runtime would fuse the node into a product. It gets rid of some nodes between them first.
bool FeedsOnlyProduct(const Node& dequantize) {
  constexpr auto kLookedThrough = std::to_array<std::string_view>({"Cast", "Dropout", "Identity", "Transpose"});
  const Node* reader = SoleReader(dequantize.output());
  while (reader && std::ranges::count(kLookedThrough, reader->op().name) > 0) reader = SoleReader(reader->output());
  return dequantize.input(0)->has_one_use() && IsProduct(reader);
}

// With quantized activations, the runtime has an exact kernel.
Outcome HideDequantizedWeight(Node& product, Rewriter& rw) {
  if (ProducedBy(product.input(0), "DequantizeLinear")) return Outcome::kNoMatch;
  return rw.ReplaceInput(product, 1, rw.Add("Sum", {product.input(1)}), SameShape::kByConstruction);
}

// The numbers of elements of the values that are computed and read.
struct ElementCounts {
  explicit ElementCounts(Model& model) {
    ForEachNode(model.graph(), [&](const Node& node) {
      for (const Value* value : node.outputs()) {
        if (value && value->shape() && !value->uses().empty()) used.insert(ElementCount(*value->shape()));
      }
    });
  }
  absl::flat_hash_set<Dim> used;
};

// Up to 1.18 the runtime frees an output that nothing reads, and still lends its buffer to a later value of the same
// size. From the second run on, that value can overlap another. A reader that takes no elements prevents it.
Outcome ReadSpareOutputs(Node& node, Rewriter& rw) {
  Outcome outcome = Outcome::kNoMatch;
  for (Value* output : node.outputs()) {
    if (!output || !output->uses().empty() || !output->shape()) continue;
    const Dim count = ElementCount(*output->shape());
    // For a Scan, the runtime infers sizes that hold only if it has an iteration.
    if (count == 0 || !(node.Is("Scan") || rw.Shared<ElementCounts>().used.contains(count))) continue;
    Model& model = rw.model();
    const bool is_scalar = output->rank() == 0;
    const Op& op = model.FindOp(is_scalar ? "Expand" : "Slice");
    if (!rw.CanEmit(op.name, output->dtype())) continue;
    const bool takes_inputs = is_scalar || op.signature->FindInput("ends");
    Values inputs = {output};
    if (takes_inputs) inputs.resize(is_scalar ? 2 : 3, rw.IntList({0}));
    const Attributes bounds = takes_inputs ? Attributes() : Attributes{{"starts", Ints{0}}, {"ends", Ints{0}}};
    // The rewriter would take back a node that nothing reads.
    InferNode(node.graph().AddNode(*node.next(), op, inputs, bounds)).IgnoreError();
    outcome = Outcome::kRewritten;
  }
  return outcome;
}

}  // namespace

ExactWeights FindExactWeights(const Model& source) {
  ExactWeights weights;
  ForEachNode(source.graph(), [&](const Node& node) {
    if (TensorPtr matrix = QuantizedMatrix(node); matrix && !FeedsOnlyProduct(node)) weights.insert(std::move(matrix));
  });
  return weights;
}

void KeepProductsExact(const ExactWeights& weights, Model& model, PassContext& context) {
  if (weights.empty() || !context.target.includes_cpu()) return;
  const Rule rule{"hide-dequantize", {}, HideDequantizedWeight};
  Rewriter rewriter(model, context);
  ForEachNode(model.graph(), [&](const Node& node) {
    Node* reader =
        weights.contains(QuantizedMatrix(node)) && FeedsOnlyProduct(node) ? SoleReader(node.output()) : nullptr;
    if (IsProduct(reader) && reader->input(1) == node.output()) rewriter.Apply(rule, *reader);
  });
}

bool HidesFromMatMul(const Node& sum, const Target& target) {
  if (ProducedBy(sum.input(0), "DequantizeLinear")) return IsProduct(SoleReader(sum.output()));
  return NeedsHiding(sum.input(0), target) && std::ranges::any_of(sum.output()->uses(), IsMatMul, &Use::node);
}

void AvoidRuntimeFaults(Model& model, PassContext& context) {
  std::vector<Rule> rules = {
      {"keep-empty-operand", {"Add", "Sub", "Mul", "Div"}, KeepEmptyOperand},
      {"rank-of-scale", {"Mul", "Div"}, RaiseRankBeforeScaling},
      {"zero-norm-bias", {"LayerNormalization"}, AddZeroBias},
      {"enlarging-prelu", {"PRelu"}, SpellOutEnlargingPRelu},
      {"shield-captured-cast", {"Cast"}, ShieldCapturedCast},
      {"hide-transpose", {"MatMul"}, HideTranspose},
      {"hide-sigmoid", {"Mul"}, HideSigmoid},
      {"relu-as-clip", {"Clip"}, KeepReluFromClip},
      {"split-by-sizes", {"Split"}, SplitShortAxisBySizes},
      {"hide-mean", {"ReduceMean"}, HideMeanFromNorm},
      {"widen-extreme", {"Min", "Max"}, WidenBroadcastingExtreme},
      {"compute-copied-size", {"Reshape"}, ComputeCopiedSize},
      {"dequantize-last", {kPassingQuantizationOn.begin(), kPassingQuantizationOn.end()}, DequantizeLast},
  };
  const bool lends_freed_buffers = Includes(context.target, Releases::Before(19));
  // For a pipeline without simplify. In spelling out a CastLike, those releases leave its second operand unread. They
  // also fail on a reduction that has nothing to do.
  std::ranges::copy_if(IdleNodeRules(), std::back_inserter(rules), [&](const Rule& rule) {
    return lends_freed_buffers && (rule.name == "cast-like" || rule.name == "idle-reduction");
  });
  absl::flat_hash_map<std::string_view, std::vector<const Rule*>> rules_by_root;
  for (const Rule& rule : rules) {
    for (const std::string_view root : rule.roots) rules_by_root[root].push_back(&rule);
  }
  const Rule read_spare{"read-spare-output", {}, ReadSpareOutputs};
  const int64_t revision = model.revision();
  Rewriter rewriter(model, context);
  // One sweep, since what a rule leaves needs no other.
  ForEachNode(model.graph(), [&](Node& node) {
    if (!node.understood() || !node.IsUsed()) return;
    if (lends_freed_buffers && node.outputs().size() > 1) rewriter.Apply(read_spare, node);
    const auto found = rules_by_root.find(node.op().name);
    if (found == rules_by_root.end()) return;
    for (const Rule* rule : found->second) {
      if (!node.removed()) rewriter.Apply(*rule, node);
    }
  });
  if (model.revision() != revision) RemoveDeadCode(model);
}

}  // namespace ortopt
