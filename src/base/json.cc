#include "base/json.h"

#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/file.h"

namespace lockstep {
namespace {

// The library's own builder searches an ordered object on every insertion, which is quadratic on
// a vocabulary or a weight index, and it puts no bound on depth.
class DocumentBuilder {
 public:
  explicit DocumentBuilder(std::string_view source) : source_(source) {}
  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(); }
  bool start_array(size_t /*size*/) { return open(); }

  bool key(std::string& name) {
    Container& object = open_.back();
    const auto [entry, is_new] = object.positions.try_emplace(name, object.keys.size());
    if (is_new) object.keys.push_back(std::move(name));
    object.next = entry->second;
    return true;
  }

  bool end_object() {
    Container& object = open_.back();
    Json::object_t members;
    members.reserve(object.keys.size());
    for (size_t i = 0; i < object.keys.size(); ++i) {
      members.emplace_back(std::move(object.keys[i]), std::move(object.values[i]));
    }
    open_.pop_back();
    return add(std::move(members));
  }

  bool end_array() {
    Json array = std::move(open_.back().values);
    open_.pop_back();
    return add(std::move(array));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) {
    const std::string_view text = error.what();  // "[json.exception.<kind>] <reason>"
    fail_input("{} is not valid JSON: {}", source_, text.substr(text.find("] ") + 2, 200));
  }

 private:
  struct Container {
    std::vector<Json> values;
    std::vector<std::string> keys;
    std::unordered_map<std::string, size_t> positions;
    size_t next = 0;  // Where the next value goes; a repeated key replaces its earlier value.
  };

  bool open() {
    if (open_.size() >= kMaxJsonDepth) {
      fail_input("{} nests deeper than {} levels", source_, kMaxJsonDepth);
    }
    open_.emplace_back();
    return true;
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
      return true;
    }
    Container& container = open_.back();
    if (container.next == container.values.size()) container.values.emplace_back();
    container.values[container.next++] = std::move(value);
    return true;
  }

  std::string_view source_;
  std::vector<Container> open_;
  Json root_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  DocumentBuilder builder(source);
  Json::sax_parse(text, &builder);
  return builder.take();
}

Json read_json_file(const std::string& path) {
  return parse_json(read_file(path), path);
}

std::string dump_json(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep
