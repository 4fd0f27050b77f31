#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// Safe as a part of a path or an address.
bool is_plain_name(std::string_view text);
bool is_commit(std::string_view text);

// For a path in the cache. Both throw a system error that says how to move the cache.
[[noreturn]] void fail_to_cache(const std::string& path);
void make_parent_folder(const std::string& path);

// One repository's folder in the cache that huggingface_hub keeps:
//
//   blobs/<etag>                   a file's content
//   snapshots/<commit>/<file>      a link to it
//   .no_exist/<commit>/<file>      notes that the commit has no such file
//   refs/<revision>                the commit that a branch or tag last pointed at
//
// Entries appear by renaming, so any number of processes and machines may share it, with or without
// working locks. The caller has checked that no name leads out of its folder.
class HubCache {
 public:
  HubCache(const std::string& root, std::string repo);

  const std::string& folder() const { return folder_; }
  std::string snapshot(const std::string& commit) const;
  std::string blob(const std::string& etag) const;
  std::string lock_file(const std::string& etag) const;

  std::string commit_of(const std::string& revision) const;  // Empty if unknown.
  void set_commit(const std::string& revision, const std::string& commit) const;

  bool has(const std::string& commit, const std::string& file) const;
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;
  bool known_absent(const std::string& commit, const std::string& file) const;
  void note_absent(const std::string& commit, const std::string& file) const;

 private:
  std::string folder_;
  std::string locks_;
};

}  // namespace lockstep
