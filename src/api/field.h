#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/ids.h"
#include "base/json_fwd.h"
#include "text/json_budget.h"

namespace lockstep {

// An input error that one field of a request caused.
class FieldError : public Error {
 public:
  FieldError(std::string field, const std::string& message)
      : Error(ErrorKind::kInput, message), field_(std::move(field)) {}
  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

// For a request that was translated from another API: a path in the translation, whose parent is
// already renamed, and the path of the client's field that it came from.
using FieldRenames = std::map<std::string, std::string>;

// A field of a JSON request, which may be missing. It knows its own path, so that whatever it
// throws names the field, the value and what would do instead. Null counts as not given.
class Field {
 public:
  // `renames` outlives this field and those inside it.
  Field(const Json* value, std::string path, const FieldRenames* renames = nullptr);

  const Json* json() const { return value_; }  // Null if the field is missing.
  const std::string& path() const { return path_; }

  bool given() const;
  bool is_null() const { return value_ != nullptr && !given(); }
  bool is_string() const;
  bool is_list() const;
  bool is_object() const;
  // Whether it is anything but false, 0, "" or a container of nothing but nulls: what clients
  // send for a feature that they do not use.
  bool asks_for_something() const;

  Field operator[](std::string_view key) const;
  // The first of these members that is given, or else the first.
  Field any_of(std::initializer_list<std::string_view> keys) const;
  Field item(size_t index) const;  // Of a list; missing beyond its end.
  // For a setting of a batch, which is one value for all prompts or a list with one for each.
  Field for_prompt(size_t index) const { return is_list() ? item(index) : *this; }

  // These are empty if the field is not given.
  std::vector<Field> items(size_t most) const;
  std::vector<std::pair<std::string, Field>> members(size_t most) const;
  std::vector<Token> tokens() const;
  std::optional<bool> boolean() const;
  std::optional<int32_t> integer(int32_t least, int32_t most = INT32_MAX) const;
  std::optional<uint64_t> bits() const;  // Of any 64-bit integer, signed or not.
  std::optional<double> number(double least, double most) const;
  std::optional<std::string_view> text() const;

  // These throw if the field is not given.
  std::string_view required_text(size_t most_bytes = SIZE_MAX) const;
  std::string_view one_of(std::initializer_list<std::string_view> words) const;

  std::string dump() const;

  // Throws "<path> is <value>: <remedy>".
  [[noreturn]] void reject(std::string_view remedy) const;

 private:
  const Json* value_;
  std::string path_;
  const FieldRenames* renames_;
};

// Owns a parsed JSON object.
class JsonDocument {
 public:
  // Throws an input error that names `source` unless `text` is a JSON object.
  JsonDocument(std::string_view text, std::string_view source);
  // For a client's request: also throws if it has too many members, or passes `budget`.
  JsonDocument(std::string_view text, std::string_view source, JsonBudget budget);
  ~JsonDocument();

  Field root() const { return {root_.get(), ""}; }

 private:
  void require_object(std::string_view source) const;

  std::unique_ptr<const Json> root_;
};

}  // namespace lockstep
