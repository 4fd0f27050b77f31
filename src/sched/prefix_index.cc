#include "sched/prefix_index.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "base/wire.h"

namespace lockstep {

PrefixIndex::Digest PrefixIndex::root_of(std::string_view salt) {
  return hash_bytes(salt);
}

PrefixIndex::Digest PrefixIndex::after(Digest parent, std::span<const Token> page) {
  return mix_bits(parent) +
         hash_bytes({reinterpret_cast<const char*>(page.data()), page.size_bytes()});
}

size_t PrefixIndex::find(Digest prefix) const {
  const size_t mask = table_.size() - 1;
  size_t at = prefix & mask;
  while (!table_[at].lanes.empty() && table_[at].prefix != prefix) at = (at + 1) & mask;
  return at;
}

void PrefixIndex::add(Digest prefix, int32_t lane) {
  if (2 * used_ >= table_.size()) {
    for (Entry& entry : std::exchange(table_, std::vector<Entry>(2 * table_.size()))) {
      if (!entry.lanes.empty()) table_[find(entry.prefix)] = std::move(entry);
    }
  }
  Entry& entry = table_[find(prefix)];
  used_ += entry.lanes.empty() ? 1 : 0;
  entry.prefix = prefix;
  entry.lanes.push_back(lane);
}

void PrefixIndex::remove(Digest prefix, int32_t lane) {
  size_t at = find(prefix);
  std::vector<int32_t>& lanes = table_[at].lanes;
  const auto held = std::ranges::find(lanes, lane);
  LOCKSTEP_CHECK(held != lanes.end());
  lanes.erase(held);
  if (!lanes.empty()) return;
  --used_;
  // A search stops at the gap, so the entries after it find their places again.
  while (!table_[at = (at + 1) % table_.size()].lanes.empty()) {
    Entry entry = std::exchange(table_[at], {});
    table_[find(entry.prefix)] = std::move(entry);
  }
}

std::vector<std::span<const int32_t>> PrefixIndex::holders(std::string_view salt,
                                                           std::span<const Token> tokens,
                                                           int32_t page_size) const {
  std::vector<std::span<const int32_t>> holders;
  for (Digest prefix = root_of(salt); std::ssize(tokens) >= page_size;
       tokens = tokens.subspan(page_size)) {
    prefix = after(prefix, tokens.first(page_size));
    const std::vector<int32_t>& lanes = table_[find(prefix)].lanes;
    if (lanes.empty()) break;
    holders.emplace_back(lanes);
  }
  return holders;
}

}  // namespace lockstep
