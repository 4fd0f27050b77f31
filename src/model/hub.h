#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "base/units.h"

namespace lockstep {

struct ModelFiles {
  bool weights = true;
  bool tokenizer = true;  // Its vocabulary, tokenizer_config.json and chat_template.jinja.
};

struct DownloadOptions {
  // Called on the caller's thread: before the first request, and then several times a second while
  // files arrive. Both counts are bytes, and `total` grows as more files become known. It may throw
  // something other than an Error to end the download.
  std::function<void(int64_t done, int64_t total)> on_progress;
  Milliseconds first_retry_pause{500};  // It doubles with each further failure.
};

// The local folder that holds the model's configs and the files asked for. `name` is a folder, or
// a Hugging Face id, whose missing files are downloaded into the cache that huggingface_hub uses.
// `revision` is a branch, tag or commit; empty means "main". docs/models.md lists the variables
// that it honours.
std::string resolve_model(const std::string& name, const std::string& revision = "",
                          ModelFiles files = {}, const DownloadOptions& options = {});

}  // namespace lockstep
