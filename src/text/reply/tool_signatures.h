#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace lockstep::reply {

// The names of a request's functions, and the JSON types that each of their parameters may have.
class ToolSignatures {
 public:
  enum Type : uint8_t { kString, kNumber, kBoolean, kNull, kArray, kObject, kTypeCount };
  using Types = std::bitset<kTypeCount>;

  ToolSignatures() = default;
  explicit ToolSignatures(const Json& tools);  // OpenAI's list, in which every function has a name.

  bool has(std::string_view function) const { return functions_.contains(function); }

  // All of them where the schema does not say.
  Types types_of(std::string_view function, std::string_view parameter) const;

  // Of the one function that has a parameter for every key of `arguments`; empty if there are more
  // such functions, or none.
  std::string only_function_for(std::string_view arguments) const;

  // Of a value that is_json().
  static Type type_of_json(std::string_view json);

 private:
  using Parameters = std::map<std::string, Types, std::less<>>;

  std::map<std::string, Parameters, std::less<>> functions_;
};

}  // namespace lockstep::reply
