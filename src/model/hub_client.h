#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace lockstep {

// What a hub says about a file. The strings are empty where it says nothing.
struct RemoteFile {
  int status = 0;  // Of HTTP; a redirect to the file's storage counts as 200.
  std::string commit;
  std::string etag;
  int64_t size = -1;  // -1 if unknown.
};

// HTTP to the hub at HF_ENDPOINT, as the user whose token is in the environment or on disk. The
// token goes to that host alone. A hub that cannot be reached, or falls silent, is a peer error.
class HubClient {
 public:
  HubClient();

  const std::string& endpoint() const { return endpoint_; }
  // The path of a file's address.
  std::string locate(const std::string& repo, const std::string& revision, const std::string& file);

  RemoteFile describe(const std::string& path);
  // Appends the rest of the file to `fd`, which holds its first bytes, and reports how many it
  // holds as they arrive. What has arrived is kept if the transfer fails.
  void append(const std::string& path, int fd, const std::function<void(int64_t)>& report);

 private:
  void prepare(const std::string& path, long patience_seconds);
  [[noreturn]] void fail_transfer(const std::string& path, int code) const;
  std::string header(const char* name) const;

  std::string endpoint_;
  std::string token_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace lockstep
