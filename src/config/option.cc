#include "config/option.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "base/list.h"

namespace lockstep {
namespace {

template <class Number>
bool parse(std::string_view text, Number& value) {
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.begin(), end, value);
  return result.ec == std::errc() && result.ptr == end;
}

std::vector<std::string_view> split_words(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(separators), text.size());
    if (end > 0) words.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return words;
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
  std::string word = text();
  for (char& c : word) c = static_cast<char>(c | 0x20);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  fail_input("{} is '{}': it must be true or false", name, text());
}

int64_t Argument::integer(int64_t least, int64_t most) const {
  int64_t value = 0;
  if (!parse(text(), value) || value < least || value > most) {
    fail_input("{} is '{}': it must be a whole number from {} to {}", name, text(), least, most);
  }
  return value;
}

std::vector<int> Argument::counts() const {
  const std::string all = text();
  std::vector<int> values;
  for (const std::string_view word : split_words(all, " ,")) {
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

const std::string& Argument::one_of(std::initializer_list<std::string_view> allowed) const {
  choices = allowed;
  if (words.size() != 1 || std::find(choices.begin(), choices.end(), words[0]) == choices.end()) {
    fail_input("{} is '{}', which lockstep does not offer: use one of {}", name, text(),
               join(std::vector<std::string>(choices.begin(), choices.end()), ", "));
  }
  return words[0];
}

void Argument::report(FlagStatus outcome, std::string reason) {
  status = outcome;
  note = std::move(reason);
}

}  // namespace lockstep
