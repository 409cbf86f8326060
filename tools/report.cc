#include "tools/report.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tools/text.h"

namespace ortopt {
namespace {

constexpr size_t kMaxListed = 10;

// The reason without its quoted names, shapes and free-standing numbers.
std::string KindOf(std::string_view reason) {
  std::string kind;
  for (size_t i = 0; i < reason.size(); ++i) {
    const char c = reason[i];
    const bool in_word = !kind.empty() && absl::ascii_isalnum(kind.back());
    const size_t close = c == '[' ? reason.find(']', i) : c == '\'' && !in_word ? reason.find(c, i + 1) : reason.npos;
    if (close != reason.npos) {
      i = close;
    } else if (in_word || !absl::ascii_isdigit(c)) {
      kind += c;
    }
  }
  return kind;
}

std::string Percent(int64_t before, int64_t after) {
  if (before == 0) return "";
  const double change = 100.0 * static_cast<double>(after - before) / static_cast<double>(before);
  return std::abs(change) < 0.5 ? "" : absl::StrFormat("%+.0f%%", change);
}

std::string Totals(const ModelStats& before, const ModelStats& after) {
  std::vector<Row> rows = {{"", "before", "after"}};
  if (!before.files.empty() && !after.files.empty()) {
    const int64_t from = before.FileBytes(), to = after.FileBytes();
    rows.push_back({"Size", FormatBytes(from), FormatBytes(to), Percent(from, to)});
    if (before.files.size() + after.files.size() > 2) {
      rows.push_back({"Files", FormatCount(std::ssize(before.files)), FormatCount(std::ssize(after.files))});
    }
  }
  if (before.ir_version != after.ir_version) {
    rows.push_back({"IR version", absl::StrCat(before.ir_version), absl::StrCat(after.ir_version)});
  }
  const auto from = before.opsets.find("ai.onnx"), to = after.opsets.find("ai.onnx");
  if (from != before.opsets.end() && to != after.opsets.end() && from->second != to->second) {
    rows.push_back({"Opset", absl::StrCat(from->second), absl::StrCat(to->second)});
  }
  rows.push_back({"Nodes", FormatCount(before.nodes), FormatCount(after.nodes), Percent(before.nodes, after.nodes)});

  // The operators that went most, then those that came.
  std::vector<OperatorChange> changes = CompareOperators(before, after);
  std::erase_if(changes, [](const OperatorChange& change) { return change.before == change.after; });
  size_t shown = 0;
  for (const bool fewer : {true, false}) {
    size_t count = 0;
    for (const OperatorChange& change : changes) {
      if ((change.after < change.before) != fewer || ++count > 6) continue;
      rows.push_back({"  " + change.op, FormatCount(change.before), FormatCount(change.after)});
      ++shown;
    }
  }
  if (shown < changes.size()) rows.push_back({absl::StrCat("  and ", changes.size() - shown, " more")});
  return FormatTable("lrrr", rows);
}

std::string WhatItDid(const PassResult& pass) {
  constexpr size_t kMaxWidth = 72;
  std::vector<std::pair<std::string, int>> applied(pass.report.applied.begin(), pass.report.applied.end());
  std::ranges::stable_sort(applied, std::greater(), &std::pair<std::string, int>::second);
  std::string text;
  for (size_t i = 0; i < applied.size(); ++i) {
    const std::string item = absl::StrCat(applied[i].first, " ", FormatCount(applied[i].second));
    if (i > 0 && text.size() + item.size() > kMaxWidth) return absl::StrCat(text, ", ", applied.size() - i, " more");
    absl::StrAppend(&text, i > 0 ? ", " : "", item);
  }
  return !text.empty() ? text : pass.changed || !pass.report.notes.empty() ? "done" : "-";
}

std::string Passes(const std::vector<PassResult>& passes) {
  std::vector<Row> rows;
  for (const PassResult& pass : passes) rows.push_back({pass.name, FormatSeconds(pass.seconds), WhatItDid(pass)});
  return rows.empty() ? "" : FormatTable("lrl", rows) + "\n";
}

std::string Notes(const std::vector<PassResult>& passes, bool all) {
  std::string text;
  absl::flat_hash_set<std::string_view> seen;
  for (const PassResult& pass : passes) {
    size_t count = 0;
    for (const std::string& note : pass.report.notes) {
      if (!seen.insert(note).second) continue;
      if (++count <= kMaxListed || all) absl::StrAppend(&text, pass.name, ": ", Printable(note), "\n");
    }
    if (count > kMaxListed && !all) {
      absl::StrAppend(&text, pass.name, ": and ", count - kMaxListed, " more; --explain shows them all\n");
    }
  }
  return text;
}

}  // namespace

std::map<std::string, std::map<std::string, Tally>> Tallies(const Report& report) {
  std::map<std::string, std::map<std::string, Tally>> tallies;
  for (const PassResult& pass : report.passes) {
    for (const auto& [kind, tally] : pass.report.found) {
      if (tally.total > 0) tallies[pass.name][kind] = tally;
    }
  }
  return tallies;
}

std::vector<std::string> WhereItLoads(const Report& report) {
  const ModelStats& result = report.after;
  std::vector<std::string> lines = {result.oldest_runtime.empty()
                                        ? "Its versions are newer than any ONNX Runtime that this ortopt knows."
                                        : absl::StrCat("It needs ONNX Runtime ", result.oldest_runtime, " or later.")};
  if (result.needs_onnx_runtime && report.target != "onnx") {
    lines.emplace_back("It has operators that only ONNX Runtime runs; for other runtimes, use --target onnx.");
  }
  return lines;
}

std::vector<DeclineGroup> GroupDeclines(const Report& report) {
  std::map<std::string, const PassResult*> last_runs;
  for (const PassResult& pass : report.passes) last_runs[pass.name] = &pass;
  std::vector<DeclineGroup> groups;
  for (const auto& [name, pass] : last_runs) {
    absl::flat_hash_map<std::pair<std::string, std::string>, size_t> index;
    for (const Declined& declined : pass->report.declined) {
      const auto [entry, is_new] = index.try_emplace({declined.rule, KindOf(declined.reason)}, groups.size());
      if (is_new) groups.push_back({name, declined.rule, declined.reason});
      groups[entry->second].nodes.push_back(declined.node);
    }
  }
  std::ranges::stable_sort(groups, std::greater(), [](const DeclineGroup& group) { return group.nodes.size(); });
  return groups;
}

std::string FormatSummary(const Report& report, bool all_notes) {
  std::string title;
  if (!report.before.files.empty() && !report.after.files.empty()) {
    title = absl::StrCat(report.before.files[0].path.lexically_normal().string(), " -> ",
                         report.after.files[0].path.lexically_normal().string(), " ");
  }
  absl::StrAppend(&title, "(target ", report.target, report.provider.empty() ? "" : " on ", report.provider, ", ",
                  FormatSeconds(report.seconds), ")");
  std::string text = absl::StrCat(Printable(title), "\n\n", Totals(report.before, report.after), "\n",
                                  Passes(report.passes), Notes(report.passes, all_notes));
  const auto format_tally = [](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.first, " ", entry.second.done, "/", entry.second.total);
  };
  for (const auto& [pass, tallies] : Tallies(report)) {
    absl::StrAppend(&text, pass, ": ", absl::StrJoin(tallies, ", ", format_tally), "\n");
  }
  if (report.verification) {
    const bool passed = report.verification->verdict == Verification::Verdict::kPassed;
    absl::StrAppend(&text, passed ? FormatVerdict(*report.verification) : "NOT VERIFIED.", "\n");
  }
  return absl::StrCat(text, absl::StrJoin(WhereItLoads(report), "\n"), "\n");
}

std::string FormatDeclines(const Report& report) {
  const std::vector<DeclineGroup> groups = GroupDeclines(report);
  if (groups.empty()) return "No rule declined a rewrite.\n";
  std::string text = "Rewrites that were declined:\n";
  for (const DeclineGroup& group : groups) {
    const size_t others = group.nodes.size() - 1;
    absl::StrAppend(&text, "  ", group.pass, "/", group.rule, ": ", Printable(group.reason), "\n      at ",
                    Printable(group.nodes[0]), others ? absl::StrCat(", and ", others, " more like it") : "", "\n");
  }
  return text;
}

std::string FormatWarnings(const Report& report) {
  std::string text;
  for (const std::string& note : report.notes) absl::StrAppend(&text, "note: ", Printable(note), "\n");
  if (report.verification && report.verification->verdict != Verification::Verdict::kPassed) {
    absl::StrAppend(&text, "warning: ", FormatVerdict(*report.verification), "\n");
  }
  if (report.defects.empty()) return text;
  absl::StrAppend(&text, "warning: the source has ", Plural(std::ssize(report.defects), "defect"),
                  " that no pass mended, so the result may not load or run:\n");
  for (size_t i = 0; i < std::min(report.defects.size(), kMaxListed); ++i) {
    absl::StrAppend(&text, "  ", Printable(report.defects[i]), "\n");
  }
  return report.defects.size() > kMaxListed ? text + "  `ortopt check` lists them all.\n" : text;
}

}  // namespace ortopt
