#include "sched/prefix_index.h"

#include <algorithm>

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

void PrefixIndex::remove(Digest prefix, int32_t lane) {
  std::vector<int32_t>& lanes = lanes_.at(prefix);
  lanes.erase(std::ranges::find(lanes, lane));
  if (lanes.empty()) lanes_.erase(prefix);
}

std::vector<std::span<const int32_t>> PrefixIndex::holders(std::string_view salt,
                                                           std::span<const Token> tokens,
                                                           int32_t page_size) const {
  std::vector<std::span<const int32_t>> holders;
  for (Digest prefix = root_of(salt); std::ssize(tokens) >= page_size;
       tokens = tokens.subspan(page_size)) {
    prefix = after(prefix, tokens.first(page_size));
    const auto found = lanes_.find(prefix);
    if (found == lanes_.end()) break;
    holders.emplace_back(found->second);
  }
  return holders;
}

}  // namespace lockstep
