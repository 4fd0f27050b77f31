#pragma once

#include <string>

namespace lockstep {

struct ModelFiles {
  bool weights = true;
  bool tokenizer = true;  // tokenizer.json, tokenizer_config.json and chat_template.jinja.
};

// The local folder that holds the model's configs and the files asked for. `name` is a folder, or
// a Hugging Face id, whose missing files are downloaded into the cache that huggingface_hub uses.
// `revision` is a branch, tag or commit; empty means "main".
//
// It honours HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE, resumes an
// interrupted download, may run in several processes at once, and falls back on the cache when the
// hub cannot be reached.
std::string resolve_model(const std::string& name, const std::string& revision = "",
                          ModelFiles files = {});

}  // namespace lockstep
