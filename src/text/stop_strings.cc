#include "text/stop_strings.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace lockstep {

uint32_t StopStrings::Pattern::next(uint32_t state, char byte) const {
  while (state > 0 && text[state] != byte) state = borders[state - 1];
  return text[state] == byte ? state + 1 : state;
}

StopStrings::StopStrings(std::vector<std::string> stops) {
  std::erase(stops, "");
  if (stops.empty()) return;
  std::ranges::sort(stops, std::greater(), [](const std::string& stop) { return stop.size(); });
  std::vector<Pattern> patterns;
  for (std::string& stop : stops) {
    Pattern pattern = {.text = std::move(stop), .borders = {0}};
    for (size_t i = 1; i < pattern.text.size(); ++i) {
      pattern.borders.push_back(pattern.next(pattern.borders.back(), pattern.text[i]));
    }
    patterns.push_back(std::move(pattern));
  }
  patterns_ = std::make_shared<const std::vector<Pattern>>(std::move(patterns));
}

StopScanner::StopScanner(StopStrings stops, bool keep_stop)
    : stops_(std::move(stops)),
      states_(stops_.patterns_ ? stops_.patterns_->size() : 0),
      keep_stop_(keep_stop) {}

std::string StopScanner::push(std::string_view text) {
  if (states_.empty()) return std::string(text);
  if (matched_) return "";
  for (const char byte : text) {
    held_ += byte;
    for (size_t i = 0; i < states_.size(); ++i) {
      const StopStrings::Pattern& pattern = (*stops_.patterns_)[i];
      states_[i] = pattern.next(states_[i], byte);
      if (states_[i] < pattern.text.size()) continue;
      matched_ = pattern.text;
      if (!keep_stop_) held_.resize(held_.size() - pattern.text.size());
      return finish();
    }
  }
  std::string released = held_.substr(0, held_.size() - std::ranges::max(states_));
  held_.erase(0, released.size());
  return released;
}

std::string StopScanner::finish() {
  return std::exchange(held_, {});
}

}  // namespace lockstep
