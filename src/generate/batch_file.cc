#include "generate/batch_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "generate/resume_marker.h"

namespace lockstep {
namespace {

UniqueFd open_to_append(const std::string& path) {
  UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file.valid()) fail_errno("cannot write " + path, ErrorKind::kInput);
  return file;
}

bool is_regular(const UniqueFd& file) {
  struct stat status{};
  return fstat(file.get(), &status) == 0 && S_ISREG(status.st_mode);
}

}  // namespace

std::vector<RequestLine> request_lines(std::string_view content) {
  if (content.starts_with("\xff\xfe") || content.starts_with("\xfe\xff")) {
    fail_input("the input is UTF-16: save it as UTF-8");
  }
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::vector<RequestLine> lines;
  for (int64_t number = 1; !content.empty(); ++number) {
    if (content.starts_with(kByteOrderMark)) content.remove_prefix(kByteOrderMark.size());
    const std::string_view line = content.substr(0, content.find_first_of("\r\n"));
    content.remove_prefix(line.size());
    content.remove_prefix(content.starts_with("\r\n") ? 2 : std::min<size_t>(1, content.size()));
    if (line.find_first_not_of(" \t") != std::string_view::npos) lines.push_back({number, line});
  }
  return lines;
}

BatchOutput::BatchOutput(std::string path, const ResumeMarker& marker) : path_(std::move(path)) {
  file_ = path_.empty() ? UniqueFd(dup(STDOUT_FILENO)) : open_to_append(path_);
  if (path_.empty() || !is_regular(file_) || path_.starts_with("/dev/")) {
    path_.clear();
    return;
  }
  if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail_input("another run is writing {}: wait for it, or choose another --output", path_);
  }
  size_t kept = 0;
  if (access(marker_path().c_str(), F_OK) == 0) {
    const std::string earlier = read_file(path_);
    kept = earlier.rfind('\n') + 1;  // npos wraps to 0.
    lines_ = std::count(earlier.begin(), earlier.end(), '\n');
    const auto difference =
        lines_ > 0 ? marker.difference_from(read_file(marker_path())) : std::nullopt;
    if (difference) {
      fail_input(
          "{} holds {} replies of an interrupted run with {}: repeat that run, choose another "
          "--output, or delete {} to start afresh",
          path_, lines_, *difference, marker_path());
    }
  }
  if (ftruncate(file_.get(), static_cast<off_t>(kept)) != 0) fail_errno("cannot write " + path_);
  // In one step, since half a marker would keep the replies from being resumed.
  const std::string draft = marker_path() + ".new";
  write_file(draft, marker.text());
  if (std::rename(draft.c_str(), marker_path().c_str()) != 0)
    fail_errno("cannot write " + marker_path());
}

void BatchOutput::append(std::string_view line) {
  write_all(file_.get(), std::string(line) + '\n', path_.empty() ? "the replies" : path_);
  ++lines_;
}

void BatchOutput::mark_complete() {
  if (path_.empty()) return;
  if (fsync(file_.get()) != 0) fail_errno("cannot write " + path_);
  unlink(marker_path().c_str());
}

}  // namespace lockstep
