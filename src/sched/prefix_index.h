#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "plan/kv_event.h"

namespace lockstep {

// Which lanes have cached which prefixes, so that choosing a lane need not search each one's tree.
// It goes by digests: a collision can cost a request its best lane, but never serves wrong data.
class PrefixIndex {
 public:
  using Digest = uint64_t;

  static Digest root_of(std::string_view salt);
  static Digest after(Digest parent, std::span<const Token> page);

  void add(Digest prefix, int32_t lane);
  void remove(Digest prefix, int32_t lane);

  // The lanes that hold each whole page of a prompt, for as long as any does. They are valid until
  // the index changes.
  std::vector<std::span<const int32_t>> holders(std::string_view salt,
                                                std::span<const Token> tokens,
                                                int32_t page_size) const;

  // Where the lanes' caches report their changes; may be empty.
  const KvEventSink& event_sink() const { return event_sink_; }
  void set_event_sink(KvEventSink sink) { event_sink_ = std::move(sink); }

 private:
  struct Entry {
    Digest prefix = 0;
    std::vector<int32_t> lanes;  // None if the entry is unused.
  };

  size_t find(Digest prefix) const;  // Its entry, or the unused one that it would take.

  KvEventSink event_sink_;
  // A hash table with linear probing, at most half full. A wide cell adds hundreds of pages a step,
  // and std::unordered_map misses the processor's caches three times for each.
  std::vector<Entry> table_ = std::vector<Entry>(64);
  size_t used_ = 0;
};

}  // namespace lockstep
