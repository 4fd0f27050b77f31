#include "model/hub.h"

#include <sys/stat.h>

#include <optional>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "model/hub_cache.h"
#include "model/hub_download.h"
#include "model/hub_settings.h"
#include "model/safetensors.h"

namespace lockstep {
namespace {

constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr const char* kTiktokenFile = "tiktoken.model";  // Kimi has this in its place.

bool is_hub_id(std::string_view name) {
  const size_t slash = name.find('/');
  return slash != std::string_view::npos && is_plain_name(name.substr(0, slash)) &&
         is_plain_name(name.substr(slash + 1));
}

// Has `obtain` put each set of files into `folder` and name the first required one that it lacks.
// Returns that, with a remedy; nothing if all is there.
std::optional<std::string> gather_files(
    const std::string& folder, ModelFiles files,
    const std::function<std::optional<std::string>(const FileSet&)>& obtain) {
  FileSet small{{kConfigFile}, {"generation_config.json", "hf_quant_config.json"}};
  if (files.tokenizer) {
    small.optional.insert(small.optional.end(),
                          {kTokenizerFile, "tokenizer_config.json", "special_tokens_map.json",
                           "chat_template.jinja", "additional_chat_templates/tool_use.jinja"});
  }
  if (files.weights) small.optional.emplace_back(kWeightsIndexFile);
  if (std::optional<std::string> missing = obtain(small)) return missing;
  if (files.tokenizer && !file_exists(folder + "/" + kTokenizerFile) && obtain({{kTiktokenFile}})) {
    return fmt::format("{} (--skip-tokenizer-init does without it)", kTokenizerFile);
  }
  if (!files.weights) return std::nullopt;
  const std::string index = folder + "/" + kWeightsIndexFile;
  if (file_exists(index)) return obtain({read_safetensors_index(index)});
  if (!obtain({{kWeightsFile}})) return std::nullopt;
  return "safetensors weights (--load-format dummy does without them)";
}

struct CachedCopy {
  std::string folder;
  std::optional<std::string> missing;
};

CachedCopy look_in_cache(const HubCache& cache, const std::string& revision, ModelFiles files) {
  const std::string commit = is_commit(revision) ? revision : cache.commit_of(revision);
  if (!is_commit(commit)) return {.missing = "revision " + revision};
  const std::string folder = cache.snapshot(commit);
  return {folder,
          gather_files(folder, files, [&](const FileSet& set) -> std::optional<std::string> {
            for (const std::string& file : set.required) {
              if (!cache.has(commit, file)) return file;
            }
            return std::nullopt;
          })};
}

std::string resolve_hub_id(const std::string& repo, const std::string& revision, ModelFiles files,
                           const DownloadOptions& options) {
  if (revision.starts_with('/') || revision.find("..") != std::string::npos) {
    fail_input("the revision \"{}\" is not a branch, a tag or a commit", revision);
  }
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings.cache, repo);
  const CachedCopy cached = look_in_cache(cache, revision, files);
  if (settings.offline) {
    if (!cached.missing) return cached.folder;
    fail_input("{} is not a folder here, and {} has no {}; unset HF_HUB_OFFLINE to download it",
               repo, cache.folder(), *cached.missing);
  }
  HubDownload download(repo, settings, cache, options, !cached.missing);
  std::string folder;
  try {
    // Every file comes from one commit, even if the branch moves meanwhile.
    const std::string commit = is_commit(revision) ? revision : download.find_commit(revision);
    folder = cache.snapshot(commit);
    const auto fetch = [&](const FileSet& set) { return download.fetch(commit, set); };
    if (const std::optional<std::string> missing = gather_files(folder, files, fetch)) {
      fail_input("{} has no {} at revision {} on {}", repo, *missing, revision, settings.endpoint);
    }
    // Last, so that an interrupted update leaves the earlier commit usable offline.
    cache.set_commit(revision, commit);
    return folder;
  } catch (const Error& error) {
    const bool of_hub = error.kind() == ErrorKind::kPeer;
    // A model runs without an optional file such as tokenizer_config.json, but not as it should.
    const bool has_gap = of_hub && download.has_found_files() && folder == cached.folder;
    if (!cached.missing && !has_gap) {
      log::warning("using the cached copy of {}, which may be out of date: {}", repo, error.what());
      return cached.folder;
    }
    if (!of_hub) throw;
    fail(ErrorKind::kPeer,
         "{} is not a folder here, nor fully in the cache: {}; check the network and HF_ENDPOINT, "
         "then run again to resume",
         repo, error.what());
  }
}

}  // namespace

std::string resolve_model(const std::string& name, const std::string& revision, ModelFiles files,
                          const DownloadOptions& options) {
  struct stat status{};
  if (stat(name.c_str(), &status) == 0) {
    if (S_ISDIR(status.st_mode)) return name;
    fail_input("{} is a file; give the folder that holds config.json and the safetensors weights",
               name);
  }
  if (!is_hub_id(name)) {
    fail_input(
        "the model folder \"{}\" does not exist; give a folder, or a Hugging Face id such as "
        "deepseek-ai/DeepSeek-V2-Lite",
        name);
  }
  return resolve_hub_id(name, revision.empty() ? "main" : revision, files, options);
}

}  // namespace lockstep
