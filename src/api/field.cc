#include "api/field.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"

namespace lockstep {
namespace {

std::string describe(const Json* value) {
  constexpr size_t kMaxShown = 60;
  if (value == nullptr) return "missing";
  const std::string text = dump_json(*value);
  return text.size() <= kMaxShown ? text : text.substr(0, kMaxShown) + "...";
}

// 16.0 will do: some clients have no other kind of number.
std::optional<int32_t> whole_number(const Json& value, int32_t least, int32_t most) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number < least || number > most || number != std::floor(number)) return std::nullopt;
  return static_cast<int32_t>(number);
}

}  // namespace

Field::Field(const Json* value, std::string path, const FieldRenames* renames)
    : value_(value), path_(std::move(path)), renames_(renames) {
  if (renames_ == nullptr) return;
  if (const auto found = renames_->find(path_); found != renames_->end()) path_ = found->second;
}

bool Field::given() const {
  return value_ != nullptr && !value_->is_null();
}

bool Field::is_string() const {
  return given() && value_->is_string();
}

bool Field::is_list() const {
  return given() && value_->is_array();
}

bool Field::is_object() const {
  return given() && value_->is_object();
}

bool Field::asks_for_something() const {
  if (!given()) return false;
  if (value_->is_boolean()) return value_->get<bool>();
  if (value_->is_number()) return value_->get<double>() != 0;
  if (value_->is_string()) return !text()->empty();
  return std::any_of(value_->begin(), value_->end(),
                     [](const Json& part) { return !part.is_null(); });
}

Field Field::operator[](std::string_view key) const {
  std::string path = path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
  if (!given()) return {nullptr, std::move(path), renames_};
  if (!value_->is_object()) reject("it must be an object");
  const auto member = value_->find(std::string(key));
  return {member == value_->end() ? nullptr : &*member, std::move(path), renames_};
}

Field Field::any_of(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (Field member = (*this)[key]; member.given()) return member;
  }
  return (*this)[*keys.begin()];
}

Field Field::item(size_t index) const {
  const bool exists = is_list() && index < value_->size();
  return {exists ? &(*value_)[index] : nullptr, fmt::format("{}[{}]", path_, index), renames_};
}

std::vector<Field> Field::items(size_t most) const {
  if (!given()) return {};
  if (!is_list()) reject("it must be a list");
  if (value_->size() > most) {
    reject(fmt::format("it has {} items, and at most {} are allowed", value_->size(), most));
  }
  std::vector<Field> items;
  items.reserve(value_->size());
  for (size_t i = 0; i < value_->size(); ++i) items.push_back(item(i));
  return items;
}

std::vector<std::pair<std::string, Field>> Field::members(size_t most) const {
  if (!given()) return {};
  if (!value_->is_object()) reject("it must be an object");
  if (value_->size() > most) {
    reject(fmt::format("it has {} members, and at most {} are allowed", value_->size(), most));
  }
  std::vector<std::pair<std::string, Field>> members;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    members.emplace_back(key, Field(&value, fmt::format("{}.{:.60}", path_, key), renames_));
  }
  return members;
}

std::vector<Token> Field::tokens() const {
  if (!given()) return {};
  if (!is_list()) reject("it must be a list of token ids");
  std::vector<Token> tokens;
  tokens.reserve(value_->size());
  for (const Json& value : *value_) {
    const std::optional<int32_t> token = whole_number(value, 0, INT32_MAX);
    if (!token) {
      item(tokens.size())
          .reject(value.is_number() ? "that token id is out of range: ids count from 0"
                                    : "it must be a token id");
    }
    tokens.push_back(*token);
  }
  return tokens;
}

std::optional<bool> Field::boolean() const {
  if (!given()) return std::nullopt;
  if (!value_->is_boolean()) reject("it must be true or false");
  return value_->get<bool>();
}

std::optional<int32_t> Field::integer(int32_t least, int32_t most) const {
  if (!given()) return std::nullopt;
  const std::optional<int32_t> number = whole_number(*value_, least, most);
  if (!number) reject(fmt::format("it must be an integer from {} to {}", least, most));
  return number;
}

std::optional<uint64_t> Field::bits() const {
  if (!given()) return std::nullopt;
  if (!value_->is_number_integer()) reject("it must be an integer of at most 64 bits");
  return value_->get<uint64_t>();
}

std::optional<double> Field::number(double least, double most) const {
  if (!given()) return std::nullopt;
  if (!value_->is_number() || value_->get<double>() < least || value_->get<double>() > most) {
    reject(fmt::format("it must be a number from {} to {}", least, most));
  }
  return value_->get<double>();
}

std::optional<std::string_view> Field::text() const {
  if (!given()) return std::nullopt;
  if (!is_string()) reject("it must be a string");
  return value_->get_ref<const std::string&>();
}

std::string_view Field::required_text(size_t most_bytes) const {
  if (is_string() && text()->size() <= most_bytes) return *text();
  if (most_bytes == SIZE_MAX) reject("it must be a string");
  reject(fmt::format("it must be a string of at most {} bytes", most_bytes));
}

std::string_view Field::one_of(std::initializer_list<std::string_view> words) const {
  if (is_string() && std::ranges::find(words, *text()) != words.end()) return *text();
  std::string listed;
  for (const std::string_view& word : words) {
    if (!listed.empty()) listed += &word + 1 == words.end() ? " or " : ", ";
    listed += fmt::format("\"{}\"", word);
  }
  reject("it must be " + listed);
}

std::string Field::dump() const {
  return given() ? dump_json(*value_) : "null";
}

void Field::reject(std::string_view remedy) const {
  throw FieldError(path_, fmt::format("{} is {}: {}", path_, describe(value_), remedy));
}

JsonDocument::JsonDocument(std::string_view text, std::string_view source)
    : root_(std::make_unique<const Json>(parse_json(text, source))) {
  require_object(source);
}

JsonDocument::JsonDocument(std::string_view text, std::string_view source, JsonBudget budget)
    : root_(std::make_unique<const Json>(budget.parse(text, source))) {
  constexpr size_t kMaxMembers = 1024;  // Finding one is a linear search.
  require_object(source);
  if (root_->size() > kMaxMembers) {
    fail_input("{} has {} fields, and at most {} are allowed", source, root_->size(), kMaxMembers);
  }
}

void JsonDocument::require_object(std::string_view source) const {
  if (!root_->is_object()) {
    fail_input("{} is {}: it must be a JSON object", source, describe(root_.get()));
  }
}

JsonDocument::~JsonDocument() = default;

}  // namespace lockstep
