#include "model/hub_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr double kLockPatienceSeconds = 900;
constexpr Milliseconds kLockPoll{50};

std::string with_home(const std::string& path) {
  return path.starts_with("~/") ? environment("HOME") + path.substr(1) : path;
}

[[noreturn]] void fail_to_write(const std::string& path) {
  fail_errno(fmt::format("cannot write {} (HF_HOME moves the cache)", path));
}

void make_parent(const std::string& path) {
  std::error_code error;
  fs::create_directories(fs::path(path).parent_path(), error);
  errno = error.value();
  if (error) fail_to_write(path);
}

UniqueFd open_to_write(const std::string& path) {
  make_parent(path);
  UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file.valid()) fail_to_write(path);
  return file;
}

void move_into_place(const std::string& from, const std::string& to) {
  if (rename(from.c_str(), to.c_str()) != 0) fail_to_write(to);
}

// Waits as long as the holder's download, `partial`, keeps growing.
UniqueFd lock(const std::string& path, const std::string& partial,
              const std::function<void(int64_t)>& watch) {
  UniqueFd file = open_to_write(path);
  auto last_growth = Clock::now();
  int64_t seen = 0;
  while (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) {
      fail_errno(fmt::format("cannot lock {} (HF_HOME moves the cache)", path));
    }
    std::error_code error;
    const auto size = static_cast<int64_t>(fs::file_size(partial, error));
    if (!error && std::exchange(seen, size) != size) last_growth = Clock::now();
    if (seconds_since(last_growth) > kLockPatienceSeconds) {
      fail(ErrorKind::kPeer,
           "another process has held {} for {} s with no sign of progress; stop it or let it "
           "finish, then run again",
           path, kLockPatienceSeconds);
    }
    watch(seen);
    std::this_thread::sleep_for(kLockPoll);
  }
  return file;
}

}  // namespace

std::string first_set(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    if (std::string value = environment(variable); !value.empty()) return value;
  }
  return "";
}

std::string hub_home() {
  if (const std::string home = environment("HF_HOME"); !home.empty()) return with_home(home);
  const std::string caches = environment("XDG_CACHE_HOME");
  return with_home((caches.empty() ? "~/.cache" : caches) + "/huggingface");
}

HubCache::HubCache(std::string repo) {
  std::string root = with_home(first_set({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}));
  if (root.empty()) root = hub_home() + "/hub";
  repo.replace(repo.find('/'), 1, "--");
  folder_ = fmt::format("{}/models--{}", root, repo);
  locks_ = fmt::format("{}/.locks/models--{}", root, repo);
}

std::string HubCache::snapshot(const std::string& commit) const {
  return fmt::format("{}/snapshots/{}", folder_, commit);
}

std::string HubCache::commit_of(const std::string& revision) const {
  const std::string path = fmt::format("{}/refs/{}", folder_, revision);
  if (!file_exists(path)) return "";
  const std::string text = read_file(path);
  return text.substr(0, text.find_first_of("\r\n "));
}

void HubCache::set_commit(const std::string& revision, const std::string& commit) const {
  if (revision == commit || commit_of(revision) == commit) return;
  const std::string path = fmt::format("{}/refs/{}", folder_, revision);
  const std::string draft = locks_ + "/ref.incomplete";
  const UniqueFd held = lock(locks_ + "/refs.lock", draft, [](int64_t /*bytes*/) {});
  // Commits have one length, so this covers whatever an interrupted writer left.
  if (write(open_to_write(draft).get(), commit.data(), commit.size()) != std::ssize(commit)) {
    fail_to_write(draft);
  }
  make_parent(path);
  move_into_place(draft, path);
}

bool HubCache::has(const std::string& commit, const std::string& file) const {
  return file_exists(snapshot(commit) + "/" + file);
}

bool HubCache::known_absent(const std::string& commit, const std::string& file) const {
  return file_exists(fmt::format("{}/.no_exist/{}/{}", folder_, commit, file));
}

void HubCache::note_absent(const std::string& commit, const std::string& file) const {
  // The note only saves a request, so a cache mounted read-only does without it.
  if (access(folder_.c_str(), W_OK) != 0) return;
  open_to_write(fmt::format("{}/.no_exist/{}/{}", folder_, commit, file));
}

void HubCache::add(const std::string& commit, const std::string& file, const std::string& etag,
                   const std::function<void(int)>& complete,
                   const std::function<void(int64_t)>& watch) const {
  const std::string blob = fmt::format("{}/blobs/{}", folder_, etag);
  const std::string partial = blob + ".incomplete";
  const UniqueFd held = lock(fmt::format("{}/{}.lock", locks_, etag), partial, watch);
  if (has(commit, file)) return;
  if (!file_exists(blob)) {
    const UniqueFd content = open_to_write(partial);
    complete(content.get());
    // Or a crash could leave a blob with the right name and size, and holes inside.
    if (fdatasync(content.get()) != 0) fail_to_write(partial);
    move_into_place(partial, blob);
  }
  const std::string link = snapshot(commit) + "/" + file;
  make_parent(link);
  unlink(link.c_str());  // It may dangle, if its blob was deleted.
  const fs::path target = fs::path(blob).lexically_relative(fs::path(link).parent_path());
  if (symlink(target.c_str(), link.c_str()) != 0) fail_to_write(link);
}

}  // namespace lockstep
