#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

// This header is slow to compile: include it from source files, and json_fwd.h from headers.
namespace lockstep {

inline constexpr int kMaxJsonDepth = 128;

// Throws an input error that names `source` and the position. Linear in the size of `text`.
Json parse_json(std::string_view text, std::string_view source);
Json read_json_file(const std::string& path);

// Compact. Bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value);

}  // namespace lockstep
