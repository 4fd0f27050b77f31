#include "text/bpe/model.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "base/random.h"
#include "text/bpe/alphabet.h"

namespace lockstep::bpe {

Model::Model(ModelDefinition definition)
    : definition_(std::move(definition)), slots_(std::bit_ceil(2 * definition_.merges.size() + 1)) {
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = find(spell_bytes(std::string(1, static_cast<char>(byte)))).value_or(kNone);
  }
  int32_t rank = 0;
  for (const Merge& merge : definition_.merges) {
    slots_[slot_of(merge.left, merge.right)] = {merge.left, merge.right, rank++};
  }
}

std::optional<Token> Model::find(const std::string& spelling) const {
  const auto entry = vocabulary().find(spelling);
  return entry == vocabulary().end() ? std::nullopt : std::optional(entry->second);
}

size_t Model::slot_of(Token left, Token right) const {
  const size_t mask = slots_.size() - 1;
  size_t index = mix_bits(static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right)) & mask;
  while (slots_[index].rank != kNone &&
         (slots_[index].left != left || slots_[index].right != right)) {
    index = (index + 1) & mask;
  }
  return index;
}

void WordEncoder::list_bytes(std::string_view word) {
  const ModelDefinition& definition = model_.definition_;
  symbols_.clear();
  bool after_unknown = false;
  for (const char byte : word) {
    Token token = model_.byte_tokens_[static_cast<uint8_t>(byte)];
    const bool fused =
        std::exchange(after_unknown, token == Model::kNone) && definition.fuse_unknown;
    if (token == Model::kNone) {
      if (!definition.unknown || fused) continue;
      token = *definition.unknown;
    }
    const auto position = static_cast<int32_t>(symbols_.size());
    symbols_.push_back({token, position - 1, position + 1});
  }
  if (!symbols_.empty()) symbols_.back().next = Model::kNone;
}

void WordEncoder::consider_pair_at(int32_t position) {
  if (position == Model::kNone || symbols_[position].next == Model::kNone) return;
  const Symbol& left = symbols_[position];
  const int32_t rank = model_.slots_[model_.slot_of(left.token, symbols_[left.next].token)].rank;
  if (rank == Model::kNone) return;
  candidates_.push_back(static_cast<uint64_t>(rank) << 32 | static_cast<uint32_t>(position));
  std::push_heap(candidates_.begin(), candidates_.end(), std::greater<>());
}

void WordEncoder::encode(std::string_view word, std::vector<Token>& output) {
  if (model_.definition_.ignore_merges) {
    if (const std::optional<Token> whole = model_.find(spell_bytes(word))) {
      output.push_back(*whole);
      return;
    }
  }
  list_bytes(word);
  for (int32_t position = 0; position < std::ssize(symbols_); ++position) {
    consider_pair_at(position);
  }
  while (!candidates_.empty()) {
    std::pop_heap(candidates_.begin(), candidates_.end(), std::greater<>());
    const Merge& merge = model_.definition_.merges[candidates_.back() >> 32];
    const auto position = static_cast<int32_t>(candidates_.back());
    candidates_.pop_back();

    // A candidate is stale if either side has been merged since it was queued.
    Symbol& left = symbols_[position];
    if (left.token != merge.left || left.next == Model::kNone) continue;
    Symbol& right = symbols_[left.next];
    if (right.token != merge.right) continue;

    left.token = merge.merged;
    left.next = right.next;
    right.token = Model::kNone;
    if (left.next != Model::kNone) symbols_[left.next].previous = position;
    consider_pair_at(left.previous);
    consider_pair_at(position);
  }
  for (const Symbol& symbol : symbols_) {
    if (symbol.token != Model::kNone) output.push_back(symbol.token);
  }
}

}  // namespace lockstep::bpe
