#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/file.h"
#include "base/units.h"

struct curl_slist;

namespace lockstep {

// Runs any number of HTTP requests at once on the calling thread. Its work grows with what arrives
// and not with what is open, so that thousands of idle streams do not delay the clock readings.
class LoadClient {
 public:
  struct Receiver {
    std::function<void(std::string_view bytes)> on_bytes;  // Of a 200's body.
    std::function<void(std::string error)> on_end;         // Empty if all of a 200 has come.
  };

  // A request fails once it has been silent for `patience_seconds`. `api_key` may be empty.
  LoadClient(const std::string& api_key, int patience_seconds);
  ~LoadClient();
  LoadClient(const LoadClient&) = delete;

  // A POST of JSON, or a GET if `body` is empty.
  void start(const std::string& url, const std::string& body, Receiver receiver);
  // Waits for something to happen, but no longer than `most`, and calls the receivers.
  void poll(Milliseconds most);
  // Waits for the first 64 MiB of a GET's body. A failure is a peer error that names `url_flag`.
  std::string get(const std::string& url, std::string_view url_flag);
  int open() const { return static_cast<int>(transfers_.size()); }

 private:
  struct Transfer;

  static int on_socket(void* easy, int socket, int what, void* self, void* marker);
  static int on_timer(void* multi, long milliseconds, void* self);
  void finish_ended();

  long patience_seconds_;
  UniqueFd epoll_;
  Clock::time_point timer_ = Clock::time_point::max();
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_;
  std::unique_ptr<void, void (*)(void*)> multi_;
  std::unordered_map<void*, std::unique_ptr<Transfer>> transfers_;  // By libcurl's handle.
};

}  // namespace lockstep
