#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "model/config.h"

struct pcre2_real_code_8;

namespace lockstep {

// A quantisation config's list of modules, such as those that it leaves alone.
class ModuleList {
 public:
  enum class Syntax : uint8_t {
    kParts,  // Some consecutive parts of a name: "mlp.gate" is not "mlp.gate_proj".
    kGlobs,  // ModelOpt's: a module, or one that holds it.
    // compressed-tensors': a whole name, "Linear" for all, or after "re:" a regular expression for
    // the start of a name.
    kNamesOrExpressions,
  };

  ModuleList() = default;
  explicit ModuleList(std::string parts) : entries_{std::move(parts)} {}
  // The list at `key`, which may be absent.
  ModuleList(const Config& config, std::string_view key, Syntax syntax);

  static ModuleList everything();

  bool has_everything() const { return has_everything_; }
  // `module` is as in "model.layers.0.self_attn.o_proj".
  bool contains(const std::string& module) const;

 private:
  bool matches(const std::string& entry, const std::string& module) const;

  Syntax syntax_ = Syntax::kParts;
  bool has_everything_ = false;
  std::vector<std::string> entries_;
  std::vector<std::shared_ptr<pcre2_real_code_8>> expressions_;
};

}  // namespace lockstep
