#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply_format.h"

// Grammars, written as the JSON of xgrammar's structural tags. Nothing is checked until they are
// compiled, but for their size.
namespace lockstep::grammar {

struct Format {
  std::string json;
};

// Throws an input error if a grammar of so many bytes is too large.
void check_size(size_t bytes);

Format literal(std::string_view text);
Format matching_regex(std::string_view pattern);
Format matching_ebnf(std::string_view rules);
Format matching_schema(std::string_view prepared_schema);
Format text_through(std::string_view end);  // Any text, up to and with the first `end`.

Format sequence(const std::vector<Format>& parts);
Format one_of(const std::vector<Format>& choices);
Format optional(const Format& part);
Format separated(const Format& part, std::string_view separator);  // One or more.

// `answer`, after whatever reasoning a reply that starts this way has.
Format after_reasoning(ReasoningStart start, const Format& answer);

// Collects the parts of a format, and throws as soon as they are too large together.
class FormatList {
 public:
  void add(Format format);
  const std::vector<Format>& all() const { return formats_; }

 private:
  std::vector<Format> formats_;
  size_t bytes_ = 0;
};

}  // namespace lockstep::grammar
