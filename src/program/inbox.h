#pragma once

#include <cstdint>

#include "plan/layout.h"
#include "program/program.h"

// The memory of one rank that its peers write to. Sizes and offsets count words, and are the same
// on every rank of a group.
namespace lockstep {

inline constexpr int64_t kWordBytes = 16;

// All-reduces use its two halves in turn. Each holds a message twice: as terms and as sums.
inline constexpr int64_t kSumHalfWords = 2 * (kMostPeerSumBytes / kWordBytes + kMostPeers);

// For the expert exchange, with room for `rows` from and to each member:
//   signals    [2, kMostPeers]: every member sends one in each of the two phases.
//   slots      [members, rows, slot_words()]: values, then in FP8 their scales; from row_words
//              on, a word for each choice.
//   returns    [members, rows, row_words]
struct ExchangeInbox {
  static constexpr int kFirstSlot = 2 * kMostPeers;
  static constexpr int kLineWords = 8;

  int members = 0;
  int rows = 0;
  int row_words = 0;  // Of a row of activations.
  int top_k = 0;
  int experts = 0;
  int first_expert = 0;
  GroupId group;

  constexpr int64_t slot_words() const { return round_up(row_words + top_k, kLineWords); }
  constexpr int64_t slot(int member, int row) const {
    return kFirstSlot + (member * rows + row) * slot_words();
  }
  constexpr int64_t returned(int member, int row) const {
    return slot(members, 0) + int64_t{member * rows + row} * row_words;
  }
  constexpr int64_t words() const { return members > 0 ? returned(members, 0) : 0; }
};

// It has no members unless the Program has an exchange through peer memory.
ExchangeInbox exchange_inbox(const Layout& layout, const Program& program);

// The part for all-reduces comes first.
constexpr int64_t sum_words(const PeerPaths& paths) {
  return paths.all_reduce_tokens > 0 ? 2 * kSumHalfWords : 0;
}

int64_t inbox_bytes(const Layout& layout, const Program& program);

}  // namespace lockstep
