// The block lists that fp16, int8 and int4 share.
#pragma once

#include <string>
#include <vector>

#include "graph/model.h"
#include "passes/options.h"
#include "passes/pass.h"

namespace ortopt {

// A pass's Options derive from this.
struct Exclusions {
  template <typename Options>
  static void DescribeExclusions(OptionTable<Options>& table) {
    table.template Add<std::vector<std::string>>("exclude_ops", &Options::exclude_ops,
                                                 "Operator types to leave as they are, such as Gather.");
    table.template Add<std::vector<std::string>>(
        "exclude_nodes", &Options::exclude_nodes,
        "Nodes to leave as they are, by their own name or that of an output or a weight. Names may have * and ?.");
  }

  bool Excludes(const Node& node) const;
  // Notes each of exclude_ops that is no operator, and each of exclude_nodes that names nothing, since an earlier pass
  // may have merged the node away.
  void NoteUnmatched(const Model& model, PassReport& report) const;

  std::vector<std::string> exclude_ops;
  std::vector<std::string> exclude_nodes;
};

}  // namespace ortopt
