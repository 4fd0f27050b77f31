#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// JSON as text that is still arriving.
namespace lockstep::reply {

// Follows brackets and strings without checking the syntax.
class JsonNesting {
 public:
  void feed(char byte);

  int64_t depth() const { return depth_; }
  bool in_string() const { return in_string_; }

 private:
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

// Picks the first JSON object out of a stream of text.
class ObjectExtractor {
 public:
  // The part of `text` that belongs to the object.
  std::string_view push(std::string_view text);

  bool began() const { return began_; }
  // The text on either side of the object.
  const std::string& before() const { return before_; }
  const std::string& after() const { return after_; }

 private:
  JsonNesting nesting_;
  bool began_ = false;
  std::string before_;
  std::string after_;
};

bool is_json(std::string_view text);

// What stands between the quotes of a JSON string that holds `text`.
std::string escape_json(std::string_view text);

// Empty unless `json` is a string.
std::optional<std::string> parse_json_string(std::string_view json);

}  // namespace lockstep::reply
