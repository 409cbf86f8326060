// Text for people to read.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ortopt {

// Writes control characters, bidirectional overrides and bytes that are not UTF-8 as escapes, so that a name from a
// model cannot drive the terminal or pass for a line of our own.
std::string Printable(std::string_view text);
// The same, but keeps line ends.
std::string PrintableLines(std::string_view text);

// Quoted for a POSIX shell, if it needs to be.
std::string ShellWord(std::string_view word);

std::string FormatBytes(int64_t bytes);     // "498 MB"
std::string FormatCount(int64_t count);     // "1,234"
std::string FormatSeconds(double seconds);  // "12 ms"
// "1 node", "2 nodes"
std::string Plural(int64_t count, std::string_view noun);

using Row = std::vector<std::string>;

// Aligned columns of Printable cells, indented. `alignment` has an 'l' or 'r' for each column.
std::string FormatTable(std::string_view alignment, const std::vector<Row>& rows);

}  // namespace ortopt
