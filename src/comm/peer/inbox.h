#pragma once

#include <cstdint>

#include "plan/layout.h"
#include "plan/peer_paths.h"
#include "program/program.h"

// The memory of one rank that its peers write to. Sizes and offsets count words, and are the same
// on every rank of a stage.
namespace lockstep::comm {

inline constexpr int64_t kWordBytes = 16;

// All-reduces use its two halves in turn. Each holds a message twice: as terms and as sums.
inline constexpr int64_t kSumHalfWords = 2 * (kMostFusedSumBytes / kWordBytes + kMostPeers);

// For the expert exchange, with room for `rows` from and to each member:
//   greetings  [2, kMostPeers]: every member sends one in each of the two phases.
//   parcels    [members, rows, parcel_words()]: values, then in FP8 their scales; from row_words
//              on, a word for each choice.
//   returns    [members, rows, row_words]
struct ExchangeInbox {
  static constexpr int kParcels = 2 * kMostPeers;
  static constexpr int kLineWords = 8;

  int members = 0;
  int rows = 0;
  int row_words = 0;  // Of a row in bfloat16.
  int top_k = 0;
  int experts = 0;

  constexpr int64_t parcel_words() const { return round_up(row_words + top_k, kLineWords); }
  constexpr int64_t parcel(int member, int row) const {
    return kParcels + (member * rows + row) * parcel_words();
  }
  constexpr int64_t returned(int member, int row) const {
    return parcel(members, 0) + int64_t{member * rows + row} * row_words;
  }
  constexpr int64_t words() const { return members > 0 ? returned(members, 0) : 0; }
};

// It has no members unless the paths ask for it and the Program has an all-to-all.
ExchangeInbox exchange_inbox(const Layout& layout, const Program& program, const PeerPaths& paths);

// The part for all-reduces comes first.
constexpr int64_t sum_words(const PeerPaths& paths) {
  return paths.all_reduce ? 2 * kSumHalfWords : 0;
}

int64_t inbox_bytes(const Layout& layout, const Program& program, const PeerPaths& paths);

}  // namespace lockstep::comm
