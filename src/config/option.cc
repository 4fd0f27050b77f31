#include "config/option.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/list.h"

namespace lockstep {
namespace {

template <class Number>
bool parse(std::string text, Number& value) {
  std::erase(text, '_');  // Python and YAML group digits with it.
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, value);
  return result.ec == std::errc() && result.ptr == end;
}

// What a size's suffix multiplies it by; 0 if the dialect has no such. vLLM's capitals are powers
// of 1,024, where SGLang's are those of the SI and an "i" makes them binary.
int64_t multiplier_of(std::string_view suffix, Dialect dialect) {
  const bool vllm = dialect == Dialect::kVllm;
  int64_t decimal = 1;
  int64_t binary = 1;
  for (const std::string_view known : split_words(vllm ? "kK mM gG tT" : "kKi MMi GGi TTi", " ")) {
    decimal *= 1000;
    binary *= 1024;
    if (suffix == known.substr(0, 1)) return decimal;
    if (suffix == known.substr(1)) return binary;
  }
  return 0;
}

}  // namespace

std::string_view name_of(FlagStatus status) {
  constexpr std::array kNames = {"honoured", "translated", "no effect", "refused"};
  return kNames.at(static_cast<size_t>(status));
}

std::vector<std::string_view> Option::all_names() const {
  return split_words(names, " ");
}

std::string Argument::text() const {
  return join(words, " ");
}

bool Argument::on() const {
  if (words.empty()) return true;
  const std::string word = lower_case(text());
  if (word == "true" || word == "yes" || word == "y" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "n" || word == "off" || word == "0") return false;
  fail_input("{} is '{}': it must be true or false", name, text());
}

int64_t Argument::integer(int64_t least, int64_t most) const {
  int64_t value = 0;
  if (!parse(text(), value) || value < least || value > most) {
    fail_input("{} is '{}': it must be a whole number from {} to {}", name, text(), least, most);
  }
  return value;
}

int64_t Argument::size(Dialect dialect, int64_t least, int64_t most) const {
  const std::string word = text();
  const size_t digits = word.find_first_not_of("-0123456789._");
  if (digits == std::string::npos) return integer(least, most);
  const int64_t multiplier = multiplier_of(std::string_view(word).substr(digits), dialect);
  const std::string factor = word.substr(0, digits);
  // Neither engine takes a fraction of a binary unit.
  const bool fraction_allowed = multiplier % 1000 == 0;
  double value = 0;
  if (multiplier > 0 && parse(factor, value) && (fraction_allowed || value == std::floor(value))) {
    value = std::round(value * static_cast<double>(multiplier));
    if (value >= static_cast<double>(least) && value <= static_cast<double>(most)) {
      return static_cast<int64_t>(value);
    }
  }
  fail_input("{} is '{}': it must be a whole number from {} to {}, such as 32000, 32k, 25.6k or {}",
             name, word, least, most, dialect == Dialect::kVllm ? "32K (32768)" : "32Ki (32768)");
}

std::vector<int> Argument::counts() const {
  const std::string all = text();
  std::vector<int> values;
  for (const std::string_view word : split_words(all, " ,[]")) {
    values.push_back(Argument{.name = name, .words = {std::string(word)}}.count());
  }
  return values;
}

double Argument::number(double least, double most) const {
  double value = 0;
  if (!parse(text(), value) || !(value >= least && value <= most)) {
    fail_input("{} is '{}': it must be a number from {} to {}", name, text(), least, most);
  }
  return value;
}

std::string Argument::one_of(std::initializer_list<std::string_view> allowed) const {
  choices = allowed;
  std::string word = lower_case(text());
  if (std::ranges::count(choices, word) == 0) {
    fail_input("{} is '{}', which lockstep does not offer: use one of {}", name, text(),
               join(std::vector<std::string>(choices.begin(), choices.end()), ", "));
  }
  return word;
}

std::string Argument::json_object() const {
  if (!parse_json(text(), name).is_object()) {
    fail_input("{} is '{}': it must be a JSON object", name, text());
  }
  return text();
}

void Argument::report(FlagStatus outcome, std::string reason) {
  status = outcome;
  note = std::move(reason);
}

}  // namespace lockstep
