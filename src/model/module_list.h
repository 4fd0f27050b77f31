#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/config.h"

struct pcre2_real_code_8;

namespace lockstep {

// A quantisation config's list of modules, such as those that it leaves alone. In any syntax, an
// entry may be "re:" and a regular expression for the start of a name.
class ModuleList {
 public:
  enum class Syntax : uint8_t {
    kParts,       // Some consecutive parts of a name: "mlp.gate" is not "mlp.gate_proj". Or a glob.
    kSubstrings,  // AWQ's. The same, but a part may be cut short, unless it is a number or "gate".
    kNames,       // compressed-tensors': a whole name, or "Linear" for all.
  };

  ModuleList() = default;
  explicit ModuleList(std::string parts) : entries_{std::move(parts)} {}
  // The lists at all `keys`, which may be absent.
  ModuleList(const Config& config, std::initializer_list<std::string_view> keys, Syntax syntax);

  static ModuleList everything();
  // The keys of the object at `key`, in the syntax kParts.
  static ModuleList keys_of(const Config& config, std::string_view key);

  bool has_everything() const { return has_everything_; }
  // `module` is as in "model.layers.0.self_attn.o_proj", and `aliases` are other names for it.
  bool contains(const std::string& module, std::span<const std::string> aliases) const;

 private:
  struct Expression {
    std::shared_ptr<pcre2_real_code_8> code;
    bool negates = false;  // Then it would find every alias that lacks the words that it excludes.
  };

  void add(const Config& config, std::string_view key, const std::string& entry);
  bool matches(const std::string& entry, const std::string& module) const;

  Syntax syntax_ = Syntax::kParts;
  bool has_everything_ = false;
  std::vector<std::string> entries_;
  std::vector<Expression> expressions_;
};

}  // namespace lockstep
