#include "text/json_budget.h"

#include "base/error.h"
#include "base/json.h"
#include "base/units.h"

namespace lockstep {

Json JsonBudget::parse(std::string_view text, std::string_view source) {
  constexpr int64_t kBytesPerValue = 16;
  constexpr int64_t kBytesPerAllocation = 112;  // Of a string, a key, a list or an object.
  bool in_string = false;
  for (size_t i = 0; i < text.size() && spent_ <= limit_; ++i) {
    const char byte = text[i];
    if (in_string) {
      if (byte == '\\') ++i;
      in_string = byte != '"';
    } else if (byte == ',') {
      spent_ += kBytesPerValue;
    } else if (byte == '"' || byte == '[' || byte == '{') {
      spent_ += kBytesPerAllocation;
      in_string = byte == '"';
    }
  }
  if (spent_ > limit_) {
    fail_input("{} has too many JSON values: they would take more than {} of memory; send less",
               source, format_bytes(limit_));
  }
  return parse_json(text, source);
}

}  // namespace lockstep
