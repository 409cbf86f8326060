// own_pass INPUT OUTPUT: runs a pass of our own, then the default pipeline.
#include <absl/status/status_macros.h>
#include <ortopt/passes/rewriter.h>
#include <ortopt/tools/optimize.h>

#include <iostream>

// exp(x) / (1 + exp(x)) is sigmoid(x), which does not overflow.
ortopt::Outcome UseSigmoid(ortopt::Node& div, ortopt::Rewriter& rw) {
  const ortopt::Node* exp = div.input(0)->producer();
  const ortopt::Node* add = div.input(1)->producer();
  if (!exp || !exp->Is("Exp") || !add || !add->Is("Add")) return ortopt::Outcome::kNoMatch;
  if (add->input(1) != exp->output()) return ortopt::Outcome::kNoMatch;
  const ortopt::TensorPtr& one = add->input(0)->constant();
  if (!one || ortopt::UniformValue(*one) != 1.0) return rw.Decline("the addend is not 1");
  return rw.Replace(div.output(), rw.Add("Sigmoid", {exp->input(0)}));
}

struct StabilizeSigmoid {
  struct Options {
    static void Describe(ortopt::OptionTable<Options>&) {}
  };
  static constexpr std::string_view kName = "stabilize-sigmoid";
  static constexpr std::string_view kSummary = "Replace exp(x) / (1 + exp(x)) by Sigmoid.";

  static absl::Status Run(ortopt::Model& model, const Options&, ortopt::PassContext& context) {
    const ortopt::Rule rules[] = {{"sigmoid", {"Div"}, UseSigmoid}};
    return ortopt::ApplyRules(model, rules, context);
  }
};

absl::StatusOr<ortopt::Report> Optimize(const char* input, const char* output) {
  ortopt::Registry registry = ortopt::BuiltInPasses();
  registry.Add<StabilizeSigmoid>();
  ABSL_ASSIGN_OR_RETURN(const ortopt::Step step, ortopt::MakeStep("stabilize-sigmoid", {}, registry));

  ortopt::OptimizeOptions options;
  ABSL_ASSIGN_OR_RETURN(options.pipeline, ortopt::LoadPipeline("default"));
  options.pipeline.steps.insert(options.pipeline.steps.begin(), step);

  ABSL_ASSIGN_OR_RETURN(ortopt::LoadedModel source, ortopt::ReadModel(input));
  return ortopt::OptimizeAndWrite(source, output, options);
}

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: own_pass INPUT OUTPUT\n";
    return 2;
  }
  const absl::StatusOr<ortopt::Report> report = Optimize(argv[1], argv[2]);
  if (!report.ok()) {
    std::cerr << "error: " << report.status().message() << "\n";
    return 1;
  }
  std::cout << ortopt::FormatSummary(*report);
}
