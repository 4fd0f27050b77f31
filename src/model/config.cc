#include "model/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"

namespace lockstep {
namespace {

constexpr size_t kShownLength = 200;

Json parse_object(std::string_view text, std::string_view source) {
  Json value = parse_json(text, source);
  if (!value.is_object()) {
    fail_input("{} must be a JSON object, but is {}", source,
               dump_json(value).substr(0, kShownLength));
  }
  return value;
}

bool within(const Json& value, Bounds bounds) {
  return value.is_number() && value.get<double>() >= bounds.least &&
         value.get<double>() <= bounds.most;
}

// The outer object still says which model it is, and as in transformers it has the first word on
// how the whole checkpoint is stored.
Json with_text_config_lifted(Json config) {
  if (!config.contains("text_config") || !config["text_config"].is_object()) return config;
  const Json text = config["text_config"];
  config.erase("text_config");
  for (const auto& [key, value] : text.get_ref<const Json::object_t&>()) {
    const bool names_model = key == "model_type" || key == "architectures";
    const bool of_checkpoint = key == "quantization_config" || key == "tie_word_embeddings";
    const bool outer_stays =
        config.contains(key) && !config[key].is_null() && (of_checkpoint || value.is_null());
    if (!names_model && !outer_stays) config[key] = value;
  }
  return config;
}

// An override of any key in the first list removes the file's keys in the second, which say the
// same. Where that holds for only some families, `sign` is a key that they alone have.
struct RivalSpellings {
  std::string_view overrides;
  std::string_view rivals;
  const char* sign = nullptr;
};

constexpr std::string_view kExpertCounts = "n_routed_experts num_experts num_local_experts";
constexpr std::string_view kDraftLayerCounts = "num_nextn_predict_layers num_mtp_layers";
constexpr std::string_view kV4Widths = "moe_intermediate_size intermediate_size";

constexpr RivalSpellings kRivalSpellings[] = {
    {"torch_dtype", "dtype"},
    {"rope_parameters rope_scaling", "rope_parameters rope_scaling"},
    {kExpertCounts, kExpertCounts},
    {kDraftLayerCounts, kDraftLayerCounts},
    {"first_k_dense_replace", "mlp_layer_types", "kv_lora_rank"},
    {"index_topk_pattern", "indexer_types"},
    {"index_topk_freq index_skip_topk_offset", "indexer_types index_topk_pattern"},
    {kV4Widths, kV4Widths, "o_lora_rank"},
    {"compress_ratios", "layer_types"},
    {"num_hash_layers", "mlp_layer_types"},
    {"qk_rope_head_dim", "partial_rotary_factor"},
    {"compress_rates", "compress_rate_csa compress_rate_hca"}};

void remove_rivals(const Json& overrides, Json& config) {
  const auto is_overridden = [&](std::string_view key) { return overrides.contains(key); };
  for (const auto& [keys, rivals, sign] : kRivalSpellings) {
    if (sign != nullptr && !config.contains(sign)) continue;
    if (std::ranges::none_of(split_words(keys, " "), is_overridden)) continue;
    for (const auto& rival : split_words(rivals, " ")) config.erase(std::string(rival));
  }
}

// Moves what also has a top-level key there, so that an override of that key counts, and an
// override of the scaling leaves it alone.
void lift_rope_parameters(Json& config) {
  Json rope = config["rope_parameters"];
  const auto lift = [&](Json& from, const char* key, const char* top_key) {
    if (!from.is_object() || !from.contains(key) || from[key].is_null()) return;
    config[top_key] = from[key];
    from.erase(key);
  };
  if (rope.contains("main") && rope.contains("compress")) {
    constexpr const char* kShare = "partial_rotary_factor";
    lift(rope["main"], "rope_theta", "rope_theta");
    lift(rope["compress"], "rope_theta", "compress_rope_theta");
    const auto share_in = [&](const char* part) {
      return rope[part].contains(kShare) ? rope[part][kShare] : Json();
    };
    if (share_in("main") == share_in("compress")) {
      for (const char* part : {"main", "compress"}) lift(rope[part], kShare, kShare);
    }
  } else if (!config.contains("compress_rope_theta")) {  // Of two bases, it would name neither.
    lift(rope, "rope_theta", "rope_theta");
  }
  config["rope_parameters"] = std::move(rope);
}

}  // namespace

Config::Config(std::string_view text, std::string file)
    : object_(std::make_shared<const Json>(parse_object(text, file))), file_(std::move(file)) {}

const Json* Config::find(std::string_view key) const {
  const auto found = object_->find(std::string(key));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const Json& Config::require(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) {
    fail_input("{} lacks {}{}; add it there or with --json-model-override-args", file_, prefix_,
               key);
  }
  return *value;
}

std::vector<const Json*> Config::items(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const Json*> items;
  for (const Json& item : *value) items.push_back(&item);
  return items;
}

bool Config::has(std::string_view key) const {
  return find(key) != nullptr;
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

bool Config::holds_text(std::string_view key) const {
  return has(key) && find(key)->is_string();
}

bool Config::holds_object(std::string_view key) const {
  return has(key) && find(key)->is_object();
}

std::string_view Config::spelling(std::initializer_list<std::string_view> keys) const {
  std::string_view found = *keys.begin();
  for (const std::string_view key : keys) {
    if (!has(key)) continue;
    if (!has(found)) found = key;
    if (*find(key) != *find(found)) {
      refuse(key, fmt::format("it must equal {}, which means the same", found));
    }
  }
  return found;
}

Config Config::with_defaults(std::string_view defaults) const {
  Json all = parse_object(defaults, "a family's defaults");
  all.update(*object_);
  Config filled = *this;
  filled.object_ = std::make_shared<const Json>(std::move(all));
  return filled;
}

int32_t Config::integer(std::string_view key, Bounds bounds,
                        std::optional<int32_t> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const Json& value = require(key);
  if (!within(value, bounds) || value.get<double>() != std::floor(value.get<double>())) {
    refuse(key, fmt::format("it must be a whole number from {:.0f} to {:.0f}", bounds.least,
                            bounds.most));
  }
  return value.get<int32_t>();
}

double Config::number(std::string_view key, Bounds bounds, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const Json& value = require(key);
  if (!within(value, bounds)) {
    refuse(key, fmt::format("it must be a number from {} to {}", bounds.least, bounds.most));
  }
  return value.get<double>();
}

bool Config::flag(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "it must be true or false");
  return value->get<bool>();
}

std::string Config::text(std::string_view key, std::string_view fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return std::string(fallback);
  if (!value->is_string()) refuse(key, "it must be a string");
  return value->get<std::string>();
}

std::string Config::choice(std::string_view key,
                           std::initializer_list<std::string_view> choices) const {
  std::string chosen = text(key, *choices.begin());
  if (std::ranges::count(choices, chosen) > 0) return chosen;
  refuse(key, fmt::format(R"(lockstep supports only "{}")", fmt::join(choices, R"(", ")")));
}

std::vector<int64_t> Config::integers(std::string_view key) const {
  std::vector<int64_t> values;
  for (const Json* item : items(key)) {
    if (!item->is_number_integer()) refuse(key, "it must be a whole number or a list of them");
    values.push_back(item->get<int64_t>());
  }
  return values;
}

std::vector<std::string> Config::texts(std::string_view key) const {
  std::vector<std::string> values;
  for (const Json* item : items(key)) {
    if (!item->is_string()) refuse(key, "it must be a list of strings");
    values.push_back(item->get<std::string>());
  }
  return values;
}

Config Config::object(std::string_view key) const {
  const Json* value = find(key);
  if (value != nullptr && !value->is_object()) refuse(key, "it must be an object");
  Config inner = *this;
  inner.object_ = std::make_shared<const Json>(value != nullptr ? *value : Json::object());
  inner.prefix_ += fmt::format("{}.", key);
  return inner;
}

void Config::refuse(std::string_view key, std::string_view reason) const {
  const Json* value = find(key);
  fail_input("{}: {}{} is {}, but {}", file_, prefix_, key,
             value != nullptr ? dump_json(*value).substr(0, kShownLength) : "not set", reason);
}

std::string override_config(std::string_view config, const std::string& path,
                            std::string_view override_args) {
  Json result = with_text_config_lifted(parse_object(config, path));
  if (override_args.empty()) return dump_json(result);
  const Json overrides =
      with_text_config_lifted(parse_object(override_args, "--json-model-override-args"));

  if (result.contains("rope_parameters")) lift_rope_parameters(result);
  remove_rivals(overrides, result);
  result.update(overrides);
  return dump_json(result);
}

}  // namespace lockstep
