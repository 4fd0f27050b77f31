#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply_format.h"

namespace lockstep::grammar {

// What a reply must look like, as JSON that format_rules.cc reads. It is the key of the cache of
// compiled grammars, and what a router sends to a cell. Nothing but its size is checked until it is
// compiled.
struct Format {
  std::string json;
};

struct SchemaOptions {
  enum class WrittenAs : uint8_t { kValue, kObject, kDsmlParameters, kGlmArguments };

  std::string name = "schema";  // In errors.
  bool strict = true;           // Else a keyword that cannot be enforced is passed over.
  WrittenAs written_as = WrittenAs::kValue;
  // Patterns for the white space after a comma or a colon, and elsewhere. By default, any.
  std::optional<std::string> gap;
  std::optional<std::string> blank;
  std::optional<std::string> forbidden;  // A pattern that no string or key may contain.
};

Format literal(std::string_view text);
Format matching_regex(std::string_view pattern);
Format matching_ebnf(std::string_view rules);
Format matching_schema(std::string_view schema_json, const SchemaOptions& options);
Format text_through(std::string_view end);  // Any text, up to and with the first `end`.
Format text_without(std::string_view pattern);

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

// Throws an input error if a grammar of so many bytes is too large.
void check_size(size_t bytes);

}  // namespace lockstep::grammar
