#include "text/reply/stop_strings.h"

#include <algorithm>
#include <utility>

namespace lockstep::reply {

void StopStrings::Search::advance(char byte) {
  while (matched > 0 && stop[matched] != byte) matched = borders[matched - 1];
  if (stop[matched] == byte) ++matched;
}

StopStrings::StopStrings(std::vector<std::string> stops, bool keep_stop) : keep_stop_(keep_stop) {
  std::erase(stops, "");
  std::sort(stops.begin(), stops.end(),
            [](const std::string& a, const std::string& b) { return a.size() > b.size(); });
  for (std::string& stop : stops) {
    Search search = {.stop = std::move(stop), .borders = {0}};
    for (size_t i = 1; i < search.stop.size(); ++i) {
      search.advance(search.stop[i]);
      search.borders.push_back(search.matched);
    }
    search.matched = 0;
    searches_.push_back(std::move(search));
  }
}

std::string StopStrings::push(std::string_view text) {
  if (matched_) return "";
  for (const char byte : text) {
    held_ += byte;
    for (Search& search : searches_) {
      search.advance(byte);
      if (search.matched < search.stop.size()) continue;
      matched_ = search.stop;
      if (!keep_stop_) held_.resize(held_.size() - search.stop.size());
      return finish();
    }
  }
  uint32_t longest = 0;
  for (const Search& search : searches_) longest = std::max(longest, search.matched);
  std::string released = held_.substr(0, held_.size() - longest);
  held_.erase(0, released.size());
  return released;
}

std::string StopStrings::finish() {
  return std::exchange(held_, {});
}

}  // namespace lockstep::reply
