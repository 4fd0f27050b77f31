#include "config/problems.h"

#include <algorithm>

namespace lockstep {

void Problems::add(std::string message) {
  if (std::ranges::count(messages_, message) == 0) messages_.push_back(std::move(message));
}

void Problems::throw_if_any() const {
  if (messages_.empty()) return;
  if (messages_.size() == 1) fail_input("{}", messages_.front());
  std::string text = fmt::format("{} problems:", messages_.size());
  for (size_t i = 0; i < messages_.size(); ++i) {
    text += fmt::format(" ({}) {}{}", i + 1, messages_[i], messages_[i].ends_with('?') ? "" : ".");
  }
  fail_input("{}", text);
}

}  // namespace lockstep
