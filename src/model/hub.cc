#include "model/hub.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <optional>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/progress_bar.h"
#include "model/hub_cache.h"
#include "model/hub_client.h"
#include "model/safetensors.h"

namespace lockstep {
namespace {

constexpr const char* kConfigFile = "config.json";
constexpr int kFruitlessAttempts = 3;
constexpr Milliseconds kRetryPause{200};
constexpr int64_t kLoggedBytes = 16 << 20;

// Safe as a part of a path or an address.
bool is_plain_name(std::string_view text) {
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
  };
  return !text.empty() && text.front() != '.' && std::all_of(text.begin(), text.end(), plain);
}

bool is_hub_id(std::string_view name) {
  const size_t slash = name.find('/');
  return slash != std::string_view::npos && is_plain_name(name.substr(0, slash)) &&
         is_plain_name(name.substr(slash + 1));
}

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool told_to_stay_offline() {
  std::string value = first_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  for (char& letter : value) letter = static_cast<char>(std::tolower(letter));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

// Calls `obtain`, which says whether the file is now in `folder`, for each file that is wanted.
// Returns what is needed and could not be had, with a remedy; nothing if all is there.
std::optional<std::string> gather(const std::string& folder, ModelFiles files,
                                  const std::function<bool(const std::string&)>& obtain) {
  if (!obtain(kConfigFile)) return kConfigFile;
  obtain("generation_config.json");
  obtain("hf_quant_config.json");
  if (files.tokenizer) {
    if (!obtain("tokenizer.json")) return "tokenizer.json (--skip-tokenizer-init does without it)";
    obtain("tokenizer_config.json");
    obtain("chat_template.jinja");
  }
  if (!files.weights) return std::nullopt;
  if (!obtain(kWeightsIndexFile)) {
    if (obtain(kWeightsFile)) return std::nullopt;
    return "safetensors weights (--load-format dummy does without them)";
  }
  for (const std::string& shard : read_safetensors_index(folder + "/" + kWeightsIndexFile)) {
    if (!obtain(shard)) return shard;
  }
  return std::nullopt;
}

// Brings one revision of a repository into the cache.
class Download {
 public:
  Download(const std::string& repo, const HubCache& cache) : repo_(repo), cache_(cache) {}

  std::string run(const std::string& revision, ModelFiles files) {
    // Every file then comes from one commit, even if the branch moves meanwhile.
    commit_ = is_commit(revision) ? revision : find_commit(revision);
    std::string folder = cache_.snapshot(commit_);
    const auto missing =
        gather(folder, files, [this](const std::string& file) { return obtain(file); });
    if (missing) {
      fail_input("{} has no {} at revision {} on {}", repo_, *missing, revision, hub_.endpoint());
    }
    // Last, so that an interrupted update leaves the earlier commit usable offline.
    cache_.set_commit(revision, commit_);
    return folder;
  }

 private:
  // Its status is 200 or 404.
  RemoteFile describe(const std::string& path) {
    RemoteFile remote = hub_.describe(path);
    if (remote.status == 401 || remote.status == 403) {
      fail_input(
          "{} is not a folder here, and {} refuses it (HTTP {}); check the spelling, or set "
          "HF_TOKEN if the model is private or gated",
          repo_, hub_.endpoint(), remote.status);
    }
    if (remote.status != 200 && remote.status != 404) {
      fail(ErrorKind::kPeer, "{}{} answered HTTP {}; try again later", hub_.endpoint(), path,
           remote.status);
    }
    if (remote.status == 200 && !(is_commit(remote.commit) && is_plain_name(remote.etag))) {
      fail(ErrorKind::kPeer, "{}{} came without a usable commit and ETag; check HF_ENDPOINT",
           hub_.endpoint(), path);
    }
    return remote;
  }

  std::string find_commit(const std::string& revision) {
    const RemoteFile config = describe(hub_.locate(repo_, revision, kConfigFile));
    if (config.status == 404) {
      fail_input(
          "{} is not a folder here, and {} has no such model at revision {}; check the "
          "spelling",
          repo_, hub_.endpoint(), revision);
    }
    return config.commit;
  }

  bool obtain(const std::string& file) {
    if (cache_.has(commit_, file)) return true;
    if (cache_.known_absent(commit_, file)) return false;
    const std::string path = hub_.locate(repo_, commit_, file);
    const RemoteFile remote = describe(path);
    if (remote.status == 404) {
      // Without the commit, it may be a mirror that lacks the file and not the repository.
      if (remote.commit == commit_) cache_.note_absent(commit_, file);
      return false;
    }
    if (remote.size >= kLoggedBytes) {
      log::info("downloading {} of {} ({})", file, repo_, format_bytes(remote.size));
    }
    ProgressBar bar(file);
    const auto report = [&](int64_t bytes) { bar.update(bytes, remote.size); };
    cache_.add(
        commit_, file, remote.etag, [&](int fd) { complete(path, remote.size, fd, report); },
        report);
    return true;
  }

  // Tries again for as long as attempts get further than any before them.
  void complete(const std::string& path, int64_t size, int fd,
                const std::function<void(int64_t)>& report) {
    const auto held = [&] { return lseek(fd, 0, SEEK_END); };
    int64_t furthest = 0;
    for (int fruitless = 0; held() != size;) {
      // Start afresh if there is too much, or if the size is unknown and so there may be.
      if (held() > size && ftruncate(fd, 0) != 0) fail_errno("cannot restart a download");
      try {
        hub_.append(path, fd, report);
        if (size < 0 || held() == size) return;
        fail(ErrorKind::kPeer, "{}{} gave {} bytes instead of {}; run again to resume",
             hub_.endpoint(), path, held(), size);
      } catch (const Error& error) {
        fruitless = held() > furthest ? 0 : fruitless + 1;
        furthest = std::max<int64_t>(furthest, held());
        if (error.kind() != ErrorKind::kPeer || fruitless == kFruitlessAttempts) throw;
        std::this_thread::sleep_for(kRetryPause * fruitless);
      }
    }
  }

  const std::string& repo_;
  const HubCache& cache_;
  HubClient hub_;
  std::string commit_;
};

struct Cached {
  std::string folder;
  std::optional<std::string> missing;
};

Cached look_in_cache(const HubCache& cache, const std::string& revision, ModelFiles files) {
  const std::string commit = is_commit(revision) ? revision : cache.commit_of(revision);
  if (!is_commit(commit)) return {.missing = "revision " + revision};
  const std::string folder = cache.snapshot(commit);
  return {folder,
          gather(folder, files, [&](const std::string& file) { return cache.has(commit, file); })};
}

std::string resolve_hub_id(const std::string& repo, const std::string& revision, ModelFiles files) {
  if (revision.starts_with('/') || revision.find("..") != std::string::npos) {
    fail_input("the revision \"{}\" is not a branch, a tag or a commit", revision);
  }
  const HubCache cache(repo);
  if (told_to_stay_offline()) {
    const Cached cached = look_in_cache(cache, revision, files);
    if (!cached.missing) return cached.folder;
    fail_input("{} is not a folder here, and {} has no {}; unset HF_HUB_OFFLINE to download it",
               repo, cache.folder(), *cached.missing);
  }
  try {
    return Download(repo, cache).run(revision, files);
  } catch (const Error& error) {
    const Cached cached = look_in_cache(cache, revision, files);
    if (!cached.missing) {
      log::warning("using the cached copy of {}, which may be out of date: {}", repo, error.what());
      return cached.folder;
    }
    if (error.kind() != ErrorKind::kPeer) throw;
    fail(ErrorKind::kPeer, "{} is not a folder here, nor fully in the cache: {}", repo,
         error.what());
  }
}

}  // namespace

std::string resolve_model(const std::string& name, const std::string& revision, ModelFiles files) {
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
  return resolve_hub_id(name, revision.empty() ? "main" : revision, files);
}

}  // namespace lockstep
