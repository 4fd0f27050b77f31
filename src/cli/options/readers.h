#pragma once

#include <string>

#include "config/option.h"

// The readers of values that several tables share.
namespace lockstep::options {

void read_api_keys(Settings& settings, Argument& argument);
void read_cache_dtype(Settings& settings, Argument& argument);
void read_context_length(Settings& settings, Argument& argument);
void read_deterministic(Settings& settings, Argument& argument);
// For context parallelism that adds ranks. Its option must be deferred.
void read_context_parallel(Settings& settings, Argument& argument);
// For context parallelism that divides the tensor-parallel ranks.
void read_context_parallel_within(Settings& settings, Argument& argument);
void read_generation_config(Settings& settings, Argument& argument);
void read_graph_sizes(Settings& settings, Argument& argument);
void read_largest_graph(Settings& settings, Argument& argument);
void read_log_level(Settings& settings, Argument& argument);
void read_memory_fraction(Settings& settings, Argument& argument);
void read_no_custom_all_reduce(Settings& settings, Argument& argument);
void read_overrides(Settings& settings, Argument& argument);
void read_page_size(Settings& settings, Argument& argument);
void read_seed(Settings& settings, Argument& argument);
void read_tokenizer_mode(Settings& settings, Argument& argument);
void read_vllm_exchange(Settings& settings, Argument& argument);

void request_exchange(RequestedExchange exchange, Settings& settings, Argument& argument);
// These build on other settings, so the options that use them must be deferred.
void read_running_cap(Settings& settings, Argument& argument);
void read_host_tier(double gigabytes, Settings& settings, Argument& argument);  // For each rank.
void override_config_key(Settings& settings, const std::string& key, const std::string& json);

}  // namespace lockstep::options
