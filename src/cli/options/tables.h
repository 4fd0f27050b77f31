#pragma once

#include <vector>

#include "config/option.h"

// The option tables. Parsing, help and the flag reference all read them.
namespace lockstep::options {

using Groups = std::vector<OptionGroup>;

const Groups& common();  // In every dialect.
const Groups& of_command(Command command);
Groups route();
const Groups& sglang();
const Groups& vllm();
const Groups& trtllm();
const Groups& variables();  // Of the environment.

inline const Groups& of_dialect(Dialect dialect) {
  return dialect == Dialect::kSglang ? sglang() : dialect == Dialect::kVllm ? vllm() : trtllm();
}

Option from_common(std::string_view main_name);

// Reasons and readers that several dialects share.
inline constexpr std::string_view kOwnKernels = "lockstep chooses its own kernels";
inline constexpr std::string_view kNoSpeculation = "speculative decoding is not built; remove it";
inline constexpr std::string_view kNoRebalancing = "expert rebalancing is not built; remove it";
inline constexpr std::string_view kNoOverlap =
    "overlapping two micro-batches is not built; remove it";

void read_cache_dtype(Settings& settings, Argument& argument);
void read_no_custom_all_reduce(Settings& settings, Argument& argument);
void read_log_level(Settings& settings, Argument& argument);
void read_memory_fraction(Settings& settings, Argument& argument);
void read_page_size(Settings& settings, Argument& argument);
void read_seed(Settings& settings, Argument& argument);
void read_vllm_exchange(Settings& settings, Argument& argument);
void wish_for(RequestedExchange wish, Settings& settings, Argument& argument);

}  // namespace lockstep::options
