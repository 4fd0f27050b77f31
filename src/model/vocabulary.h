#pragma once

#include <cstdint>

#include "model/shard_builder.h"

namespace lockstep {

// The embedding and the head, each divided among the ranks of a lane. Their weights are made on
// first use, and shared by all later ones.
class Vocabulary {
 public:
  explicit Vocabulary(ShardBuilder& builder);

  // Both write every rank's `out`. The second embeds the token after each, and follows sample().
  void embed(BufferId out);
  void embed_next(BufferId out);

  // Samples from the logits of `states`, [samples, hidden], on the lane's first rank.
  void sample(BufferId states);
  // Gives the lane's other ranks those tokens, and returns their buffer.
  BufferId share_samples();

 private:
  BufferId embedding();
  BufferId head();
  BufferId shard_of(const char* tensor, bool is_head);
  BufferId sampled();
  void add_embedding(BufferId kept_tokens, BufferId out, bool next);
  int64_t first_token() const { return builder_.place.index * shard_tokens_; }

  ShardBuilder& builder_;
  const Architecture& model_;
  int64_t shard_tokens_;
  BufferId embedding_;
  BufferId head_;
};

}  // namespace lockstep
