#pragma once

#include <cstdint>

#include "backend/cpu/context.h"

namespace lockstep::cpu {

// Causal attention of finished queries over a plane. MLA with absorbed weights is the case of one
// cached head whose value is the start of its key.
struct PagedAttention {
  BufferId cache;
  BufferId rope_cache;  // Optional: the last columns of the one cached head's key.
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t key_dim = 0;  // Cached head h has its key at column h * key_dim,
  int64_t value_dim = 0;
  int64_t value_column = 0;  // and its value h * value_dim after this one.
  float softmax_scale = 0;
  BufferId selection;  // Optional; see op::Indexer.

  // Row i of both belongs to token tokens.begin + i. Head h reads key_dim values from column
  // h * key_dim and writes value_dim at the same place, so the two may be the same memory.
  Range tokens;
  InRows queries;
  OutRows out;
};

void prepare(Context& context, const PagedAttention& attention);
void run(const Context& context, const PagedAttention& attention);

}  // namespace lockstep::cpu
