#include "model/hub_blob.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <functional>
#include <utility>

#include "base/crypto.h"
#include "base/error.h"

namespace lockstep {
namespace {

// Processes with the same tag run on one kernel, where a lock holds on any file system.
std::string host_tag() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return to_hex(sha256(boot + name.data()).substr(0, 4));
}

void for_each_block(int fd, const std::string& path,
                    const std::function<void(std::string_view)>& take) {
  std::string block(1 << 20, '\0');
  for (int64_t at = 0; const ssize_t count = pread(fd, block.data(), block.size(), at);) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_errno("cannot read " + path);
    take(std::string_view(block).substr(0, count));
    at += count;
  }
}

}  // namespace

BlobWriter::BlobWriter(const HubCache& cache, std::string etag)
    : etag_(std::move(etag)), blob_(cache.blob(etag_)), own_prefix_(blob_ + "." + host_tag()) {
  const std::string lock = cache.lock_file(etag_);
  make_parent_folder(blob_);
  make_parent_folder(lock);
  lock_ = UniqueFd(open(lock.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0664));
  if (lock_.valid()) {
    fchmod(lock_.get(), 0664);  // Whatever the umask, as huggingface_hub does for a group's cache.
    locked_ = flock(lock_.get(), LOCK_EX | LOCK_NB) == 0;
    lock_is_taken_ = !locked_ && errno == EWOULDBLOCK;
  }
  list_others();
}

void BlobWriter::list_others() {
  std::error_code unreadable;
  const std::filesystem::path folder = std::filesystem::path(blob_).parent_path();
  for (const auto& entry : std::filesystem::directory_iterator(folder, unreadable)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(etag_ + ".") || !name.ends_with(".incomplete")) continue;
    const std::string path = blob_ + name.substr(etag_.size());
    // NFS answers stat() from a cache, and asks the server when a file is opened.
    const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status{};
    if (fstat(file.get(), &status) != 0) continue;
    others_.push_back({.path = path,
                       .bytes = status.st_size,
                       .age = std::chrono::seconds(std::time(nullptr) - status.st_mtime),
                       .abandoned = locked_ && path.starts_with(own_prefix_)});
  }
  std::ranges::sort(others_, std::greater(), &PartialFile::bytes);
}

bool BlobWriter::busy_elsewhere(std::chrono::seconds idle) const {
  return lock_is_taken_ || std::ranges::any_of(others_, [&](const PartialFile& other) {
           return !other.abandoned && other.age <= idle;
         });
}

void BlobWriter::start() {
  path_ = fmt::format("{}{}.incomplete", own_prefix_, to_hex(random_bytes(4)));
  file_ = UniqueFd(open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0666));
  if (!file_.valid()) fail_to_cache(path_);
  if (others_.empty()) return;
  const UniqueFd largest(open(others_.front().path.c_str(), O_RDONLY | O_CLOEXEC));
  if (largest.valid()) {
    for_each_block(largest.get(), others_.front().path,
                   [this](std::string_view block) { append(block); });
  }
  // Another machine's stays until the blob is there, since its writer may only have paused.
  for (const PartialFile& other : others_) {
    if (other.abandoned) unlink(other.path.c_str());
  }
}

void BlobWriter::append(std::string_view bytes) {
  write_all(file_.get(), bytes, path_ + " (HF_HOME moves the cache)");
  size_ += std::ssize(bytes);
}

void BlobWriter::clear() {
  if (ftruncate(file_.get(), 0) != 0) fail_to_cache(path_);
  size_ = 0;
}

bool BlobWriter::matches_etag() const {
  const bool of_git = etag_.size() == 40;
  if ((!of_git && etag_.size() != 64) ||
      etag_.find_first_not_of("0123456789abcdef") != std::string::npos) {
    return true;
  }
  Digest digest(of_git ? Digest::Algorithm::kSha1 : Digest::Algorithm::kSha256);
  if (of_git) digest.update(fmt::format("blob {}{}", size_, '\0'));
  for_each_block(file_.get(), path_, [&](std::string_view block) { digest.update(block); });
  return to_hex(digest.finish()) == etag_;
}

void BlobWriter::publish() {
  // Or a crash could leave a blob with the right name and size, and holes inside.
  if (fdatasync(file_.get()) != 0) fail_to_cache(path_);
  // On NFS, replacing a blob would break the descriptors that other machines have open on it.
  if (file_exists(blob_)) {
    unlink(path_.c_str());
  } else if (std::rename(path_.c_str(), blob_.c_str()) != 0 && errno != ENOENT) {
    fail_to_cache(blob_);
  }
  for (const PartialFile& other : others_) unlink(other.path.c_str());
}

}  // namespace lockstep
