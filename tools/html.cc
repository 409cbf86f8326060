#include "tools/html.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "tools/text.h"
#include "tools/version.h"

namespace ortopt {
namespace {

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --text: #1d2430; --soft: #5b6575; --line: #dde2ea; --card: #f4f6f9; --page: #fff;
        --before: #a9b2c1; --after: #2563eb; --new: #dbe7ff; --bad: #b42318; }
@media (prefers-color-scheme: dark) {
  :root { --text: #e6e9ef; --soft: #9aa4b5; --line: #333b49; --card: #1c222c; --page: #12161d;
          --before: #667085; --after: #6ea0ff; --new: #1d3461; --bad: #ff8a80; }
}
body { font: 15px/1.5 system-ui, sans-serif; color: var(--text); background: var(--page); max-width: 1080px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere; }
h1 { font-size: 1.6em; margin: 0; } h2 { font-size: 1.15em; margin: 1.8em 0 .5em; }
.soft, th, figcaption, summary { color: var(--soft); } .bad { color: var(--bad); }
.cards { display: flex; flex-wrap: wrap; gap: .8em; margin: 1.2em 0; }
.cards div { flex: 1 1 auto; background: var(--card); border-radius: 8px; padding: .7em 1em; }
.cards b { display: block; font-size: 1.3em; }
.scroll, figure { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; overflow-wrap: break-word; }
th { font-weight: 500; } th, td { text-align: left; padding: .25em 1em .25em 0; border-bottom: 1px solid var(--line); }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.chart { width: 45%; min-width: 6em; } .time { width: 15%; min-width: 4em; }
.bar { height: 7px; margin: 2px 0; border-radius: 2px; }
.key { display: inline-block; width: .7em; height: .7em; border-radius: 2px; margin-right: .3em; }
.before { background: var(--before); } .after { background: var(--after); }
.pictures { display: flex; flex-wrap: wrap; gap: 1em; align-items: flex-start; }
figure { flex: 1 1 auto; margin: 0; padding: .7em; border: 1px solid var(--line); border-radius: 8px; }
svg { display: block; margin: .5em auto 0; } svg path { fill: none; stroke: var(--before); }
svg rect { fill: var(--card); stroke: var(--before); } svg .new rect { fill: var(--new); stroke: var(--after); }
svg text { font: 11px monospace; fill: var(--text); text-anchor: middle; }
summary { cursor: pointer; }
)";

// All text from a model or a user goes through here.
std::string Escape(std::string_view text) {
  return absl::StrReplaceAll(Printable(text), {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

std::string Cell(std::string_view text) { return absl::StrCat("<td>", Escape(text), "</td>"); }
std::string NumberCell(std::string_view text) { return absl::StrCat("<td class=number>", Escape(text), "</td>"); }

std::string Bar(std::string_view side, double value, double largest) {
  return absl::StrFormat(R"(<div class="bar %s" style="width:%.1f%%"></div>)", side,
                         value > 0 ? std::max(100 * value / largest, 0.3) : 0);
}

std::string Table(std::string_view head, std::string_view rows) {
  return absl::StrCat("<div class=scroll><table><tr>", head, "</tr>\n", rows, "</table></div>\n");
}

std::string Section(std::string_view id, std::string_view title, std::string_view body) {
  return body.empty() ? "" : absl::StrCat("<section id=", id, "><h2>", title, "</h2>\n", body, "</section>\n");
}

std::string List(const std::vector<std::string>& items) {
  constexpr size_t kMaxItems = 200;
  std::string list;
  for (size_t i = 0; i < std::min(items.size(), kMaxItems); ++i) {
    absl::StrAppend(&list, "<li>", Escape(items[i]), "</li>\n");
  }
  if (items.size() > kMaxItems) {
    absl::StrAppend(&list, "<li>and ", items.size() - kMaxItems, " more, in the JSON report</li>");
  }
  return list.empty() ? "" : absl::StrCat("<ul>", list, "</ul>\n");
}

std::string Details(std::string_view summary, const std::vector<std::string>& items) {
  return items.empty() ? ""
                       : absl::StrCat("<details><summary>", Escape(summary), "</summary>", List(items), "</details>");
}

struct Pair {
  std::string label;
  int64_t before;
  int64_t after;
};

std::string Chart(const std::vector<Pair>& pairs, std::string (*format)(int64_t)) {
  double largest = 1;
  for (const Pair& pair : pairs) largest = std::max<double>({largest, 1.0 * pair.before, 1.0 * pair.after});
  std::string rows;
  for (const Pair& pair : pairs) {
    absl::StrAppend(&rows, "<tr>", Cell(pair.label), NumberCell(format(pair.before)), NumberCell(format(pair.after)),
                    "<td class=chart>", Bar("before", 1.0 * pair.before, largest),
                    Bar("after", 1.0 * pair.after, largest), "</td></tr>\n");
  }
  return Table(R"(<th></th><th class=number><span class="key before"></span>before</th>)"
               R"(<th class=number><span class="key after"></span>after</th><th></th>)",
               rows);
}

std::string Cards(const Report& report) {
  std::string cards;
  const auto add = [&](std::string_view label, std::string_view value) {
    absl::StrAppend(&cards, "<div><span class=soft>", Escape(label), "</span><b>", Escape(value), "</b></div>\n");
  };
  add("Nodes", absl::StrCat(FormatCount(report.before.nodes), " → ", FormatCount(report.after.nodes)));
  if (!report.after.files.empty()) {
    add("Size", absl::StrCat(FormatBytes(report.before.FileBytes()), " → ", FormatBytes(report.after.FileBytes())));
  }
  for (const auto& [pass, tallies] : Tallies(report)) {
    for (const auto& [kind, tally] : tallies) {
      add(absl::StrCat(pass, ": ", kind), absl::StrCat(tally.done, " of ", tally.total));
    }
  }
  add("Time", FormatSeconds(report.seconds));
  return absl::StrCat("<div class=cards>", cards, "</div>\n");
}

std::string Bytes(const Report& report) {
  std::vector<Pair> pairs;
  if (!report.after.files.empty()) pairs.push_back({"All files", report.before.FileBytes(), report.after.FileBytes()});
  std::map<std::string, Pair> by_type;
  for (const auto& [dtype, part] : report.before.weights) by_type[dtype].before = part.bytes;
  for (const auto& [dtype, part] : report.after.weights) by_type[dtype].after = part.bytes;
  for (const auto& [dtype, pair] : by_type) pairs.push_back({dtype + " tensors", pair.before, pair.after});
  return Chart(pairs, FormatBytes);
}

std::string Operators(const Report& report) {
  std::vector<Pair> pairs;
  for (const OperatorChange& change : CompareOperators(report.before, report.after)) {
    pairs.push_back({change.op, change.before, change.after});
  }
  return Chart(pairs, FormatCount);
}

std::string Passes(const Report& report) {
  double longest = 0;
  for (const PassResult& pass : report.passes) longest = std::max(longest, pass.seconds);
  std::string rows;
  for (const PassResult& pass : report.passes) {
    absl::StrAppend(&rows, R"(<tr><td style="white-space:nowrap">)", Escape(pass.name), "</td>",
                    NumberCell(FormatSeconds(pass.seconds)), "<td class=time>", Bar("after", pass.seconds, longest),
                    "</td>",
                    NumberCell(absl::StrCat(FormatCount(pass.nodes_before), " → ", FormatCount(pass.nodes_after))),
                    "<td>", Escape(absl::StrJoin(pass.report.applied, ", ", absl::PairFormatter(" "))),
                    Details(Plural(std::ssize(pass.report.notes), "note"), pass.report.notes), "</td></tr>\n");
  }
  if (rows.empty()) return "";
  return Table("<th>Pass</th><th class=number>Time</th><th></th><th class=number>Nodes</th><th>Rules applied</th>",
               rows);
}

std::string Declines(const Report& report) {
  std::string rows;
  for (const DeclineGroup& group : GroupDeclines(report)) {
    absl::StrAppend(&rows, "<tr>", Cell(absl::StrCat(group.pass, "/", group.rule)), "<td>", Escape(group.reason),
                    Details(Plural(std::ssize(group.nodes), "node"), group.nodes), "</td></tr>\n");
  }
  return rows.empty() ? "<p>No rule declined a rewrite.</p>"
                      : Table("<th>Rule</th><th>Reason, at the first node</th>", rows);
}

std::string Verified(const Verification& verification) {
  std::string rows;
  for (const OutputError& error : verification.outputs) {
    absl::StrAppend(&rows, "<tr>", Cell(error.output), NumberCell(absl::StrFormat("%.3g", error.largest_error)),
                    "</tr>\n");
  }
  return absl::StrCat(verification.verdict == Verification::Verdict::kPassed ? "<p>" : "<p class=bad>",
                      Escape(FormatVerdict(verification)), "</p>", Details("Inputs", verification.feeds),
                      rows.empty() ? "" : Table("<th>Output</th><th class=number>Largest error</th>", rows));
}

struct Box {
  std::string label;
  double width = 0;
  double x = 0;  // Of the centre.
  int row = 0;
};

constexpr int kRowPitch = 30, kBoxHeight = 18, kGap = 8;

// Each node goes one row below its lowest input, as near to the middle of its inputs as its neighbours allow.
std::vector<Box> LayOut(const Block& block) {
  constexpr size_t kMaxLabel = 36;
  std::vector<Box> boxes;
  std::vector<std::vector<size_t>> rows;
  for (const BlockNode& node : block.nodes) {
    Box box{node.op.substr(node.op.rfind('.') + 1, kMaxLabel)};
    box.width = 6.7 * static_cast<double>(box.label.size()) + 12;
    for (const int input : node.inputs) box.row = std::max(box.row, boxes[input].row + 1);
    if (box.row == std::ssize(rows)) rows.emplace_back();
    rows[box.row].push_back(boxes.size());
    boxes.push_back(box);
  }
  for (std::vector<size_t>& row : rows) {
    for (const size_t i : row) {
      for (const int input : block.nodes[i].inputs) boxes[i].x += boxes[input].x / std::ssize(block.nodes[i].inputs);
    }
    std::ranges::stable_sort(row, {}, [&](size_t i) { return boxes[i].x; });
    double free = -HUGE_VAL, pushed = 0;
    for (const size_t i : row) {
      const double x = std::max(boxes[i].x, free + boxes[i].width / 2);
      pushed += x - std::exchange(boxes[i].x, x);
      free = x + boxes[i].width / 2 + kGap;
    }
    for (const size_t i : row) boxes[i].x -= pushed / std::ssize(row);
  }
  return boxes;
}

// Operators that `source` lacks stand out.
std::string Picture(std::string_view title, const Block& block, const ModelStats& source) {
  const std::vector<Box> boxes = LayOut(block);
  double left = 0, right = 0;
  int height = 0;
  std::string edges, nodes;
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Box& box = boxes[i];
    const BlockNode& node = block.nodes[i];
    const int top = box.row * kRowPitch + 1;
    left = std::min(left, box.x - box.width / 2), right = std::max(right, box.x + box.width / 2);
    height = std::max(height, top + kBoxHeight + 1);
    for (const int input : node.inputs) {
      // An edge that skips rows swings aside, so as not to hide behind them.
      const Box& from = boxes[input];
      const int bottom = from.row * kRowPitch + 1 + kBoxHeight;
      const double swing =
          box.row - from.row > 1 ? std::copysign(std::min(50 + 6 * (box.row - from.row), 170), from.x + box.x) : 0;
      const int bend = (top - bottom) / (swing == 0 ? 2 : 6);
      left = std::min(left, std::min(from.x, box.x) + 0.75 * swing),
      right = std::max(right, std::max(from.x, box.x) + 0.75 * swing);
      absl::StrAppendFormat(&edges, "M%.0f %dC%.0f %d %.0f %d %.0f %d", from.x, bottom, from.x + swing, bottom + bend,
                            box.x + swing, top - bend, box.x, top);
    }
    absl::StrAppendFormat(&nodes,
                          R"(<g class="%s"><title>%s</title><rect x="%.0f" y="%d" width="%.0f" height="%d" rx="4"/>)"
                          R"(<text x="%.0f" y="%d">%s</text></g>)"
                          "\n",
                          source.operators.contains(node.op) ? "" : "new",
                          Escape(absl::StrCat(node.name, " ", node.type)), box.x - box.width / 2, top, box.width,
                          kBoxHeight, box.x, top + 13, Escape(box.label));
  }
  const double width = right - left + 4;
  return absl::StrFormat(
      R"(<figure><figcaption>%s: %s</figcaption><svg width="%.0f" height="%d" viewBox="%.0f 0 %.0f %d">)"
      R"(<path d="%s"/>%s</svg></figure>)",
      title, Plural(std::ssize(boxes), "node"), width, height, left - 2, width, height, edges, nodes);
}

std::string Pictures(const Report& report) {
  if (report.block_before.nodes.empty()) return "";
  const int64_t repeats = report.block_before.repeats;
  return absl::StrCat(
      "<p class=soft>",
      repeats > 0 ? absl::StrCat("One of ", repeats, " like it.")
                  : "No block repeats, so this is the start of the graph.",
      " Constants are left out, and new operators are blue. Point at a node for its name and shape.</p>",
      "<div class=pictures>", Picture("Before", report.block_before, report.before),
      Picture("After", report.block_after, report.before), "</div>\n");
}

}  // namespace

std::string ToHtml(const Report& report) {
  const std::string title =
      Escape(report.before.files.empty() ? "model" : report.before.files[0].path.filename().string());
  return absl::StrCat(
      "<!doctype html>\n<html lang=en><head><meta charset=utf-8>\n"
      R"(<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">)"
      R"(<meta name=viewport content="width=device-width, initial-scale=1">)"
      "\n<title>ortopt: ",
      title, "</title>\n<style>", kStyle, "</style></head>\n<body><h1>", title, "</h1>\n<div class=soft>",
      Escape(absl::StrCat("ortopt ", Version(), ", pipeline ", report.pipeline, ", target ", report.target,
                          report.provider.empty() ? "" : " on ", report.provider, ". ",
                          absl::StrJoin(WhereItLoads(report), " "))),
      "</div>\n", Cards(report), Section("notes", "Notes", List(report.notes)),
      Section("defects", "Defects that remain", List(report.defects)), Section("passes", "Passes", Passes(report)),
      Section("bytes", "Bytes", Bytes(report)), Section("operators", "Operators", Operators(report)),
      Section("declined", "Declined rewrites", Declines(report)),
      Section("verification", "Verification", report.verification ? Verified(*report.verification) : ""),
      Section("block", "One block", Pictures(report)), "</body></html>\n");
}

}  // namespace ortopt
