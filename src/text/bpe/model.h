#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "text/bpe/definition.h"

namespace lockstep::bpe {

// The vocabulary and its merges. Threads may share one, each with a WordEncoder of its own.
class Model {
 public:
  explicit Model(ModelDefinition definition);

  const Vocabulary& vocabulary() const { return definition_.vocabulary; }
  std::optional<Token> find(const std::string& spelling) const;

 private:
  friend class WordEncoder;
  static constexpr int32_t kNone = -1;

  struct Slot {
    Token left = kNone;
    Token right = kNone;
    int32_t rank = kNone;  // Indexes definition_.merges.
  };

  // Where the pair is, or the free slot where it would go.
  size_t slot_of(Token left, Token right) const;

  ModelDefinition definition_;
  std::array<Token, 256> byte_tokens_ = {};
  std::vector<Slot> slots_;  // An open-addressed hash table, at most half full.
};

// Merges the bytes of one word at a time, in O(n log n), and reuses its memory between words.
class WordEncoder {
 public:
  explicit WordEncoder(const Model& model) : model_(model) {}

  void encode(std::string_view word, std::vector<Token>& output);

 private:
  // A linked list, so that merging moves nothing.
  struct Symbol {
    Token token;  // Model::kNone once it is merged into the symbol before it.
    int32_t previous;
    int32_t next;
  };

  void list_bytes(std::string_view word);
  void consider_pair_at(int32_t position);

  const Model& model_;
  std::vector<Symbol> symbols_;
  std::vector<uint64_t> candidates_;  // A min-heap of rank << 32 | position.
};

}  // namespace lockstep::bpe
