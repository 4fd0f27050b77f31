#include "model/hub_cache.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <functional>

#include "base/crypto.h"
#include "base/error.h"
#include "base/file.h"

namespace lockstep {
namespace {

// Has `make` create the entry under a name that no other process uses, and then puts it in place.
void replace_entry(const std::string& path, const std::function<void(const std::string&)>& make) {
  make_parent_folder(path);
  const std::string draft = fmt::format("{}.{}.tmp", path, to_hex(random_bytes(4)));
  make(draft);
  if (std::rename(draft.c_str(), path.c_str()) != 0) fail_to_cache(path);
}

}  // namespace

bool is_plain_name(std::string_view text) {
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
  };
  return !text.empty() && text.front() != '.' && std::all_of(text.begin(), text.end(), plain);
}

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

void fail_to_cache(const std::string& path) {
  fail_errno(fmt::format("cannot write {} (HF_HOME moves the cache)", path));
}

void make_parent_folder(const std::string& path) {
  std::error_code error;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), error);
  errno = error.value();
  if (error) fail_to_cache(path);
}

HubCache::HubCache(const std::string& root, std::string repo) {
  repo.replace(repo.find('/'), 1, "--");
  folder_ = fmt::format("{}/models--{}", root, repo);
  locks_ = fmt::format("{}/.locks/models--{}", root, repo);
}

std::string HubCache::snapshot(const std::string& commit) const {
  return fmt::format("{}/snapshots/{}", folder_, commit);
}

std::string HubCache::blob(const std::string& etag) const {
  return fmt::format("{}/blobs/{}", folder_, etag);
}

std::string HubCache::lock_file(const std::string& etag) const {
  return fmt::format("{}/{}.lock", locks_, etag);
}

std::string HubCache::commit_of(const std::string& revision) const {
  const std::string path = fmt::format("{}/refs/{}", folder_, revision);
  if (!file_exists(path)) return "";
  const std::string text = read_file(path);
  return text.substr(0, text.find_first_of("\r\n "));
}

void HubCache::set_commit(const std::string& revision, const std::string& commit) const {
  if (revision == commit || commit_of(revision) == commit) return;
  replace_entry(fmt::format("{}/refs/{}", folder_, revision),
                [&](const std::string& draft) { write_file(draft, commit); });
}

bool HubCache::has(const std::string& commit, const std::string& file) const {
  return file_exists(snapshot(commit) + "/" + file);
}

void HubCache::link(const std::string& commit, const std::string& file,
                    const std::string& etag) const {
  if (has(commit, file)) return;
  const std::filesystem::path path = snapshot(commit) + "/" + file;
  const auto target = std::filesystem::path(blob(etag)).lexically_relative(path.parent_path());
  replace_entry(path, [&](const std::string& draft) {
    if (symlink(target.c_str(), draft.c_str()) != 0) fail_to_cache(path);
  });
}

bool HubCache::known_absent(const std::string& commit, const std::string& file) const {
  return file_exists(fmt::format("{}/.no_exist/{}/{}", folder_, commit, file));
}

void HubCache::note_absent(const std::string& commit, const std::string& file) const {
  // The note only saves a request, so a cache mounted read-only does without it.
  if (file_exists(folder_) && access(folder_.c_str(), W_OK) != 0) return;
  const std::string path = fmt::format("{}/.no_exist/{}/{}", folder_, commit, file);
  make_parent_folder(path);
  write_file(path, "");
}

}  // namespace lockstep
