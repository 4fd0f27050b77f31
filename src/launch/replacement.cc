#include "launch/replacement.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "model/checkpoint.h"
#include "model/weight_digest.h"

namespace lockstep {
namespace {

// What a trainer rewrites as it saves, and no answer depends on.
constexpr std::array kBookkeepingKeys = {"_name_or_path", "auto_map", "transformers_version",
                                         "use_cache"};

void require_same_json(const std::string& path, const std::string& serving,
                       const std::string& replacement) {
  const Json ours = parse_json(serving.empty() ? "{}" : serving, "the config that is being served");
  const Json theirs = parse_json(replacement.empty() ? "{}" : replacement, path);
  for (const Json* config : {&ours, &theirs}) {
    for (const auto& item : config->items()) {
      const std::string& key = item.key();
      if (std::ranges::count(kBookkeepingKeys, key) > 0) continue;
      // Unlike Json, this type compares objects whatever the order of their keys.
      if (nlohmann::json(ours.value(key, Json())) == nlohmann::json(theirs.value(key, Json())))
        continue;
      fail_input(
          "{} differs in {} from the one that is being served: an update changes only weights. If "
          "it is the same model, copy the served file there",
          path, key);
    }
  }
}

}  // namespace

std::string inspect_replacement(const std::string& folder, const ModelSource& serving,
                                const std::string& override_args, bool with_draft_layer) {
  if (folder.find('\0') != std::string::npos || !file_exists(folder + "/config.json")) {
    fail_input(
        "model_path must be a folder that holds config.json, at the same path on every node");
  }
  const ModelSource found = read_model_source(folder, override_args);
  require_same_json(folder + "/config.json", serving.config, found.config);
  require_same_json(folder + "/hf_quant_config.json", serving.modelopt_config,
                    found.modelopt_config);
  const Checkpoint checkpoint(folder);
  const Model model(serving);
  ModelSource replacement = serving;
  replacement.stored_dtype = checkpoint.matrix_dtype();
  const DType stored = Model(replacement).facts().matrix_dtype;
  if (stored != model.facts().matrix_dtype) {
    fail_input("the matrices in {} are {}, and those being served are {}: save them in that type",
               folder, name_of(stored), name_of(model.facts().matrix_dtype));
  }
  if (model.facts().tied_head && checkpoint.tied_tensors() == TiedTensors::kDifferent) {
    fail_input(
        "the head in {} differs from its embedding, and those being served are one matrix: start "
        "a new server for it",
        folder);
  }
  checkpoint.check(model);
  if (with_draft_layer) checkpoint.check_draft_layer(model.facts());
  return weight_digest(folder);
}

}  // namespace lockstep
