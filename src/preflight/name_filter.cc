#include "preflight/name_filter.h"

#include <algorithm>

#include "preflight/text.h"

namespace lockstep::preflight {

NameFilter::NameFilter(std::string_view text) : excludes(text.starts_with('^')) {
  if (excludes) text.remove_prefix(1);
  exact = text.starts_with('=');
  if (exact) text.remove_prefix(1);
  for (const std::string& item : parts_of(text, ",")) {
    const size_t colon = item.find(':');
    if (colon == 0) continue;
    Entry& entry = entries.emplace_back(Entry{item.substr(0, colon)});
    if (colon == std::string::npos) continue;
    // A rail and a plane may follow the port.
    const std::string rest = item.substr(colon + 1);
    entry.port = static_cast<int>(number_in(rest.substr(0, rest.find(':'))).value_or(kAnyPort));
  }
}

bool NameFilter::matches(const Entry& entry, std::string_view name, int port) const {
  return (exact ? name == entry.name : name.starts_with(entry.name)) &&
         (port == kAnyPort || entry.port == kAnyPort || port == entry.port);
}

bool NameFilter::selects(std::string_view name, int port) const {
  const auto lists = [&](const Entry& entry) { return matches(entry, name, port); };
  return (entries.empty() || std::ranges::any_of(entries, lists)) != excludes;
}

}  // namespace lockstep::preflight
