#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "model/hub_cache.h"

namespace lockstep {

// Puts one file's content into the cache.
//
// On Lustre, GPFS and some NFS mounts, every machine is granted the same lock. So no two writers
// ever share a file: each has its own blobs/<etag>.<host><random>.incomplete, and resumes another's
// by copying it. The lock, and the other partial files, only keep it from downloading what someone
// else is downloading. What has been written stays if the writer goes before publish().
class BlobWriter {
 public:
  BlobWriter(const HubCache& cache, std::string etag);

  // The size of the largest partial file that others had left or were writing at construction.
  int64_t bytes_elsewhere() const { return others_.empty() ? 0 : others_.front().bytes; }
  // Whether another process holds the lock, or another machine has written within `idle`.
  bool busy_elsewhere(std::chrono::seconds idle) const;

  // Makes this writer's file, from the largest partial one. The rest need it to have been called.
  void start();
  int64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();
  // Whether the content hashes to the ETag: by SHA-256 for a file in LFS, and as a git blob for the
  // rest. True if the ETag has the form of neither.
  bool matches_etag() const;
  // Renames the file into place, and deletes the partial files that it supersedes.
  void publish();

 private:
  struct PartialFile {
    std::string path;
    int64_t bytes = 0;
    std::chrono::seconds age{};
    bool abandoned = false;  // It is this machine's, and nobody here has the lock.
  };

  void list_others();

  std::string etag_;
  std::string blob_;
  std::string own_prefix_;
  UniqueFd lock_;
  bool locked_ = false;
  bool lock_is_taken_ = false;       // With neither of the two, the file system has no locks.
  std::vector<PartialFile> others_;  // The largest first.
  std::string path_;
  UniqueFd file_;
  int64_t size_ = 0;
};

}  // namespace lockstep
