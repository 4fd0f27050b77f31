#include "text/bpe/regex_dialect.h"

#include <cctype>

#include "base/error.h"
#include "text/utf8.h"

namespace lockstep::bpe {
namespace {

struct NewCharacters {
  std::string_view category;
  std::string_view ranges;
};

// What Unicode 15.0 to 16.0 added. Oniguruma knows these characters, recent emoji among them;
// PCRE2 10.42 stops at Unicode 14 and would split around them.
constexpr NewCharacters kNewCharacters[] = {
    {"Lu", "1C89 A7CB-A7CC A7DA A7DC 10D50-10D65"},
    {"Ll", "1C8A A7CD A7DB 10D70-10D85 1DF25-1DF2A"},
    {"Lm", "10D4E 10D6F 16D40-16D42 16D6B-16D6C 1E030-1E06D 1E4EB"},
    {"Lo",
     "105C0-105F3 10D4A-10D4D 10D4F 10EC2-10EC4 1123F-11240 11380-11389 1138B 1138E "
     "11390-113B5 113B7 113D1 113D3 11BC0-11BE0 11F02 11F04-11F10 11F12-11F33 1342F "
     "13441-13446 13460-143FA 16100-1611D 16D43-16D6A 18CFF 1B132 1B155 1E4D0-1E4EA "
     "1E5D0-1E5ED 1E5F0 2B739 2EBF0-2EE5D 31350-323AF"},
    {"Mn",
     "897 ECE 10D69-10D6D 10EFC-10EFF 11241 113BB-113C0 113CE 113D0 113D2 113E1-113E2 "
     "11F00-11F01 11F36-11F3A 11F40 11F42 11F5A 13440 13447-13455 1611E-16129 1612D-1612F "
     "1E08F 1E4EC-1E4EF 1E5EE-1E5EF"},
    {"Mc",
     "CF3 113B8-113BA 113C2 113C5 113C7-113CA 113CC-113CD 113CF 11F03 11F34-11F35 11F3E-11F3F "
     "11F41 1612A-1612C"},
    {"Nd",
     "10D40-10D49 116D0-116E3 11BF0-11BF9 11F50-11F59 16130-16139 16D70-16D79 1CCF0-1CCF9 "
     "1E4F0-1E4F9 1E5F1-1E5FA"},
    {"No", "1D2C0-1D2D3"},
    {"Pd", "10D6E"},
    {"Po",
     "1B4E-1B4F 1B7F 113D4-113D5 113D7-113D8 11B00-11B09 11BE1 11F43-11F4F 16D6D-16D6F 1E5FF"},
    {"Sm", "10D8E-10D8F"},
    {"So",
     "2427-2429 2FFC-2FFF 31E4-31E5 31EF 1CC00-1CCEF 1CD00-1CEB3 1F6DC 1F774-1F776 1F77B-1F77F "
     "1F7D9 1F8B2-1F8BB 1F8C0-1F8C1 1FA75-1FA77 1FA87-1FA89 1FA8F 1FAAD-1FAAF 1FABB-1FABF "
     "1FAC6 1FACE-1FACF 1FADA-1FADC 1FADF 1FAE8-1FAE9 1FAF7-1FAF8 1FBCB-1FBEF"},
};

// The members of a bracketed class that holds the characters with this property.
std::string members_of(std::string_view property) {
  std::string members = fmt::format("\\p{{{}}}", property);
  for (const auto& [category, ranges] : kNewCharacters) {
    if (!category.starts_with(property)) continue;
    members += "\\x{";
    for (const char c : ranges) {
      members += c == ' ' ? "}\\x{" : c == '-' ? "}-\\x{" : std::string_view(&c, 1);
    }
    members += '}';
  }
  return members;
}

class Translator {
 public:
  explicit Translator(std::string_view pattern) : pattern_(pattern), rest_(pattern) {}

  std::string translate() {
    // DeepSeek-V2 has this pattern. Retrying it from each space of a run that failed to match
    // would take quadratic time, and cannot succeed.
    if (pattern_ == "\\s+$") result_ += "(?<!\\p{White_Space})";
    while (!rest_.empty()) {
      if (rest_[0] == '\\' && rest_.size() > 1) {
        translate_escape();
      } else {
        check_construct();
        if (rest_[0] == '[' || rest_[0] == ']') in_class_ = rest_[0] == '[';
        result_ += take(1);
      }
    }
    return result_;
  }

 private:
  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  [[noreturn]] void refuse(std::string_view construct) const {
    fail_input("'{}' in the pattern '{}' is not supported", construct, pattern_);
  }

  void check_construct() const {
    if (in_class_) {
      if (rest_.starts_with('[')) refuse("[ inside a class");
      if (rest_.starts_with("&&")) refuse("&&");
      return;
    }
    for (const std::string_view construct : {"}+", "{,", "(?m", "(?i)", "(*", "[]", "[^]"}) {
      if (rest_.starts_with(construct)) refuse(construct);
    }
  }

  void translate_escape() {
    const std::string_view escape = take(2);
    const char letter = escape[1];
    if (letter == 's' || letter == 'S') {
      // PCRE2's own \s also takes U+180E, which stopped being a space in Unicode 6.3.
      result_ += letter == 's' ? "\\p{White_Space}" : "\\P{White_Space}";
    } else if (letter == 'd') {
      add_property("Nd", false);
    } else if (contains("pPx", escape.substr(1)) && rest_.starts_with('{')) {
      const std::string_view braces = take(rest_.find('}') + 1);
      if (braces.size() < 3 || braces[1] == '^') refuse(escape);
      const std::string_view name = braces.substr(1, braces.size() - 2);
      if (letter == 'x') {
        result_ += fmt::format("\\x{}", braces);
      } else {
        add_property(name, letter == 'P');
      }
    } else if (std::isalnum(static_cast<unsigned char>(letter)) == 0 ||
               contains("fnrt", escape.substr(1))) {
      result_ += escape;
    } else {
      refuse(escape);
    }
  }

  void add_property(std::string_view name, bool negated) {
    if (in_class_ && negated) refuse("\\P inside a class");
    // The two libraries disagree on what belongs to a script, so only general categories pass.
    if (name.size() > 2 || !contains("LMNPSZ", name.substr(0, 1))) {
      refuse(fmt::format("\\p{{{}}}", name));
    }
    const std::string members = members_of(name);
    result_ += in_class_ ? members : fmt::format("[{}{}]", negated ? "^" : "", members);
  }

  std::string_view pattern_;
  std::string_view rest_;
  std::string result_;
  bool in_class_ = false;
};

}  // namespace

std::string to_pcre2_dialect(std::string_view pattern) {
  return Translator(pattern).translate();
}

}  // namespace lockstep::bpe
