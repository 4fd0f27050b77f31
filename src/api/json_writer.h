#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/ids.h"

namespace lockstep {

// Appends compact JSON to a string, with no tree in between: this runs once for every token of
// every stream. Objects and lists are written by the callable that they are given.
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(out), start_(out.size()) {}

  void value(std::nullptr_t) { raw("null"); }
  void value(bool flag) { raw(flag ? "true" : "false"); }
  void value(std::string_view text);  // Bytes that are not UTF-8 become U+FFFD.
  void value(const char* text) { value(std::string_view(text)); }
  void value(float number);   // The shortest digits that read back the same; null unless finite.
  void value(double number);  // The same.
  void value(std::span<const Token> tokens);
  void value(std::integral auto number) { integer(static_cast<int64_t>(number)); }

  template <class T>
  void value(const std::optional<T>& maybe) {
    maybe ? value(*maybe) : value(nullptr);
  }

  void raw(std::string_view json);
  void copy(std::string_view json);  // Of compact JSON from elsewhere, made safe for an event.
  void key(std::string_view name);

  void member(std::string_view name, const auto& content) {
    key(name);
    value(content);
  }

  void object(const auto& write_members) { enclose("{", write_members, '}'); }
  void list(const auto& write_items) { enclose("[", write_items, ']'); }

  void object(std::string_view name, const auto& write_members) {
    key(name);
    object(write_members);
  }

  void list(std::string_view name, const auto& write_items) {
    key(name);
    list(write_items);
  }

 private:
  void integer(int64_t number);

  void enclose(std::string_view open, const auto& write, char close) {
    raw(open);
    write();
    out_ += close;
  }

  std::string& out_;
  size_t start_;
};

// For a member that is null when its text is empty.
inline std::optional<std::string_view> unless_empty(std::string_view text) {
  return text.empty() ? std::nullopt : std::optional(text);
}

// The object whose members `write_members(JsonWriter&)` writes.
std::string json_object(const auto& write_members) {
  std::string text;
  JsonWriter json(text);
  json.object([&] { write_members(json); });
  return text;
}

// Appends the same as a server-sent event.
void append_event(std::string& events, const auto& write_members) {
  events += "data: ";
  JsonWriter json(events);
  json.object([&] { write_members(json); });
  events += "\n\n";
}

}  // namespace lockstep
