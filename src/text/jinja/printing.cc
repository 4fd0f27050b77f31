#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <utility>

#include "base/error.h"
#include "text/jinja/containers.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

// fmt picks the same digits and the same notation as Python, but writes 1.0 as "1".
std::string format_float(double value) {
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// Appends a quoted string. `escape` gives a character's escape, or nothing if it needs none.
template <class Escape>
void print_quoted(Heap& heap, std::string_view text, char quote, std::string& output,
                  Escape escape) {
  output += quote;
  size_t done = 0;
  for (size_t offset = 0; offset < text.size();) {
    const size_t begin = offset;
    const char32_t character = next_character(text, offset);
    const bool is_plain = character >= ' ' && character < 0x7F;
    if (is_plain && text[begin] != quote && character != '\\') continue;
    const size_t known = std::string_view("\\\n\r\t").find(text[begin]);
    const std::string escaped = text[begin] == quote ? std::string{'\\', quote}
                                : known != std::string_view::npos
                                    ? std::string{'\\', "\\nrt"[known]}
                                    : escape(static_cast<uint32_t>(character));
    if (escaped.empty()) continue;
    heap.append(output, text.substr(done, begin - done));
    heap.append(output, escaped);
    done = offset;
  }
  heap.append(output, text.substr(done));
  output += quote;
}

std::string python_escape(uint32_t character) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(character));
  if (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS) return "";
  if (character <= 0xFF) return fmt::format("\\x{:02x}", character);
  if (character <= 0xFFFF) return fmt::format("\\u{:04x}", character);
  return fmt::format("\\U{:08x}", character);
}

std::string json_escape(uint32_t character, bool ensure_ascii) {
  if (character == '\b') return "\\b";
  if (character == '\f') return "\\f";
  if (character >= ' ' && !ensure_ascii) return "";
  if (character <= 0xFFFF) return fmt::format("\\u{:04x}", character);
  character -= 0x10000;
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + (character >> 10),
                     0xDC00 + (character & 0x3FF));
}

// Python's repr(value).
void print_literal(Heap& heap, Value value, std::string& output) {
  const DepthGuard level = heap.descend();
  if (value.is_string()) {
    const bool use_double = contains(value.string(), "'") && !contains(value.string(), "\"");
    print_quoted(heap, value.string(), use_double ? '"' : '\'', output, python_escape);
  } else if (const List* list = value.list()) {
    const bool is_tuple = list->kind == List::Kind::kTuple;
    output += is_tuple ? '(' : '[';
    for (const Value& item : list->items) {
      if (&item != list->items.data()) heap.append(output, ", ");
      print_literal(heap, item, output);
    }
    heap.append(output, !is_tuple ? "]" : list->items.size() == 1 ? ",)" : ")");
  } else if (const Dict* dict = value.dict()) {
    output += '{';
    for (const auto& entry : dict->entries) {
      if (&entry != dict->entries.data()) heap.append(output, ", ");
      print_literal(heap, entry.first, output);
      output += ": ";
      print_literal(heap, entry.second, output);
    }
    output += '}';
  } else if (value.is<bool>()) {
    heap.append(output, value.truthy() ? "True" : "False");
  } else if (value.is_number()) {
    heap.append(output, value.is<double>() ? format_float(value.number())
                                           : std::to_string(value.integer()));
  } else if (value.is_absent()) {
    heap.append(output, value.is<None>() ? "None" : "Undefined");
  } else {
    fail_input("a {} cannot be printed", value.type_name());
  }
}

class JsonPrinter {
 public:
  JsonPrinter(Heap& heap, const JsonStyle& style) : heap_(heap), style_(style) {}
  std::string take() { return std::move(output_); }

  void write(Value value) {
    const DepthGuard level = heap_.descend();
    if (value.is_string()) {
      print_quoted(heap_, value.string(), '"', output_,
                   [&](uint32_t character) { return json_escape(character, style_.ensure_ascii); });
    } else if (value.list() != nullptr) {
      write_items("[]", value.list()->items, [&](Value item) { write(item); });
    } else if (value.dict() != nullptr) {
      write_object(value.dict()->entries);
    } else if (value.is<bool>() || value.is<None>()) {
      heap_.append(output_, value.is<None>() ? "null" : value.truthy() ? "true" : "false");
    } else if (value.is_number()) {
      print(heap_, value, output_);
    } else {
      value.fail_expected("a value that JSON can hold");
    }
  }

 private:
  void write_object(std::vector<std::pair<Value, Value>> entries) {
    if (style_.sort_keys) sort_by_key(heap_, entries, false);
    write_items("{}", entries, [&](const auto& entry) {
      write(entry.first.is_string() ? entry.first : to_json(heap_, entry.first, {}));
      heap_.append(output_, style_.key_separator);
      write(entry.second);
    });
  }

  template <class Item, class WriteItem>
  void write_items(std::string_view brackets, const std::vector<Item>& items,
                   WriteItem write_item) {
    output_ += brackets[0];
    ++depth_;
    for (const Item& item : items) {
      if (&item != items.data()) heap_.append(output_, style_.item_separator);
      start_line();
      write_item(item);
    }
    --depth_;
    if (!items.empty()) start_line();
    output_ += brackets[1];
  }

  void start_line() {
    if (!style_.indent) return;
    output_ += '\n';
    heap_.spend_bytes(depth_);
    for (int i = 0; i < depth_; ++i) heap_.append(output_, *style_.indent);
  }

  Heap& heap_;
  const JsonStyle& style_;
  std::string output_;
  int depth_ = 0;
};

}  // namespace

void print(Heap& heap, Value value, std::string& output) {
  if (value.is_string()) {
    heap.append(output, value.string());
  } else if (!value.is<Undefined>()) {
    print_literal(heap, value, output);
  }
}

std::string_view to_text(Heap& heap, Value value) {
  if (value.is_string()) return value.string();
  std::string text;
  print(heap, value, text);
  return heap.make_string(std::move(text)).string();
}

Value to_json(Heap& heap, Value value, const JsonStyle& style) {
  JsonPrinter printer(heap, style);
  printer.write(value);
  return heap.make_string(printer.take());
}

}  // namespace lockstep::jinja
