#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>

namespace lockstep {

// The value of the first of these environment variables that is set; empty if none is.
std::string first_set(std::initializer_list<const char*> variables);
// HF_HOME, or its default.
std::string hub_home();

// One repository's folder in the cache that huggingface_hub keeps:
//
//   blobs/<etag>                   a file's content
//   snapshots/<commit>/<file>      a link to it
//   .no_exist/<commit>/<file>      notes that the commit has no such file
//   refs/<revision>                the commit that a branch or tag last pointed at
//
// Entries appear atomically, so any number of processes may share it. The caller has checked that
// no name leads out of its folder.
class HubCache {
 public:
  explicit HubCache(std::string repo);

  const std::string& folder() const { return folder_; }
  std::string snapshot(const std::string& commit) const;

  std::string commit_of(const std::string& revision) const;  // Empty if unknown.
  void set_commit(const std::string& revision, const std::string& commit) const;

  bool has(const std::string& commit, const std::string& file) const;
  bool known_absent(const std::string& commit, const std::string& file) const;
  void note_absent(const std::string& commit, const std::string& file) const;

  // Links `file` to the blob `etag`. If that is missing, `complete` gets a descriptor of as much of
  // it as earlier attempts left, and must add the rest. While another process does so, this one
  // waits, and tells `watch` how many bytes have arrived.
  void add(const std::string& commit, const std::string& file, const std::string& etag,
           const std::function<void(int)>& complete,
           const std::function<void(int64_t)>& watch) const;

 private:
  std::string folder_;
  std::string locks_;
};

}  // namespace lockstep
