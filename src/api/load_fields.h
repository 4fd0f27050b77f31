#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "plan/engine.h"

namespace lockstep {

struct LoadField {
  std::string_view name;  // In /cluster.
  int64_t LoadStatus::* member;
  bool is_total = false;  // It only grows, until a restart sets it back.
};

inline constexpr std::array kLoadFields = {
    LoadField{"running", &LoadStatus::running},
    LoadField{"waiting", &LoadStatus::waiting},
    LoadField{"used_tokens", &LoadStatus::used_tokens},
    LoadField{"cache_tokens", &LoadStatus::cache_tokens},
    LoadField{"retractions", &LoadStatus::retractions, true},
    LoadField{"idle_tokens", &LoadStatus::idle_tokens},
    LoadField{"host_tokens", &LoadStatus::host_tokens},
    LoadField{"reused_tokens", &LoadStatus::reused_tokens, true},
    LoadField{"reloaded_tokens", &LoadStatus::reloaded_tokens, true},
    LoadField{"evicted_tokens", &LoadStatus::evicted_tokens, true},
    LoadField{"open_transfers", &LoadStatus::open_transfers},
    LoadField{"transferred_tokens", &LoadStatus::transferred_tokens, true},
    LoadField{"failed_transfers", &LoadStatus::failed_transfers, true},
    LoadField{"verifications", &LoadStatus::verifications, true},
    LoadField{"accepted_drafts", &LoadStatus::accepted_drafts, true},
    LoadField{"window_tokens", &LoadStatus::window_tokens},
    LoadField{"window_used_tokens", &LoadStatus::window_used_tokens},
    LoadField{"window_idle_tokens", &LoadStatus::window_idle_tokens}};

static_assert(sizeof(LoadStatus) == kLoadFields.size() * sizeof(int64_t), "list the new field");

}  // namespace lockstep
