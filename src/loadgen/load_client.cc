#include "loadgen/load_client.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "net/libcurl.h"

namespace lockstep {

struct LoadClient::Transfer {
  Receiver receiver;
  std::unique_ptr<CURL, void (*)(CURL*)> easy{libcurl().easy_init(), libcurl().easy_cleanup};
  std::string refusal;  // The beginning of a body that is not a 200's.

  long status() const {
    long code = 0;
    libcurl().easy_getinfo(easy.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  std::string error(CURLcode code) const {
    if (code != CURLE_OK) return libcurl().easy_strerror(code);
    return status() == 200 ? "" : fmt::format("HTTP {}: {}", status(), refusal);
  }

  static size_t receive(char* data, size_t /*unit*/, size_t bytes, void* self) {
    constexpr size_t kMaxRefusalBytes = 300;
    Transfer& transfer = *static_cast<Transfer*>(self);
    if (transfer.status() == 200) {
      transfer.receiver.on_bytes({data, bytes});
    } else {
      transfer.refusal.append(data, std::min(bytes, kMaxRefusalBytes - transfer.refusal.size()));
    }
    return bytes;
  }
};

LoadClient::LoadClient(const std::string& api_key, int patience_seconds)
    : patience_seconds_(patience_seconds),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      headers_(libcurl().slist_append(nullptr, "Content-Type: application/json"),
               libcurl().slist_free_all),
      multi_(libcurl().multi_init(), [](CURLM* multi) { libcurl().multi_cleanup(multi); }) {
  if (!epoll_.valid() || !headers_ || !multi_) fail(ErrorKind::kSystem, "libcurl could not start");
  libcurl().slist_append(headers_.get(), "Expect:");  // Saves a long prompt a round trip.
  if (!api_key.empty()) {
    libcurl().slist_append(headers_.get(), ("Authorization: Bearer " + api_key).c_str());
  }
  libcurl().multi_setopt(multi_.get(), CURLMOPT_SOCKETFUNCTION, on_socket);
  libcurl().multi_setopt(multi_.get(), CURLMOPT_SOCKETDATA, this);
  libcurl().multi_setopt(multi_.get(), CURLMOPT_TIMERFUNCTION, on_timer);
  libcurl().multi_setopt(multi_.get(), CURLMOPT_TIMERDATA, this);
}

LoadClient::~LoadClient() {
  for (const auto& [easy, transfer] : transfers_) libcurl().multi_remove_handle(multi_.get(), easy);
}

void LoadClient::start(const std::string& url, const std::string& body, Receiver receiver) {
  auto transfer = std::make_unique<Transfer>(Transfer{std::move(receiver)});
  CURL* easy = transfer->easy.get();
  if (easy == nullptr) fail(ErrorKind::kSystem, "libcurl could not start a request");
  libcurl().easy_setopt(easy, CURLOPT_URL, url.c_str());
  libcurl().easy_setopt(easy, CURLOPT_PROTOCOLS_STR, "http,https");
  libcurl().easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  libcurl().easy_setopt(easy, CURLOPT_HTTPHEADER, headers_.get());
  libcurl().easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, patience_seconds_);
  libcurl().easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, 1L);
  libcurl().easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, patience_seconds_);
  libcurl().easy_setopt(easy, CURLOPT_WRITEFUNCTION, Transfer::receive);
  libcurl().easy_setopt(easy, CURLOPT_WRITEDATA, transfer.get());
  if (!body.empty()) libcurl().easy_setopt(easy, CURLOPT_COPYPOSTFIELDS, body.c_str());
  transfers_.emplace(easy, std::move(transfer));
  libcurl().multi_add_handle(multi_.get(), easy);
}

void LoadClient::poll(Milliseconds most) {
  const Clock::time_point now = Clock::now();
  const auto wait = std::chrono::ceil<Milliseconds>(std::clamp(timer_, now, now + most) - now);
  std::array<epoll_event, 256> events{};
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), wait.count());
  int running = 0;
  // With no flags, libcurl finds out by itself what a socket is ready for.
  for (int i = 0; i < count; ++i) {
    libcurl().multi_socket_action(multi_.get(), events[i].data.fd, 0, &running);
  }
  if (Clock::now() >= timer_) {
    timer_ = Clock::time_point::max();
    libcurl().multi_socket_action(multi_.get(), CURL_SOCKET_TIMEOUT, 0, &running);
  }
  finish_ended();
}

std::string LoadClient::get(const std::string& url, std::string_view url_flag) {
  constexpr size_t kMostBytes = size_t{64} << 20;
  std::string body;
  std::string error;
  start(url, "",
        {[&](std::string_view bytes) { body += bytes.substr(0, kMostBytes - body.size()); },
         [&](std::string reason) { error = std::move(reason); }});
  while (open() > 0) poll(Milliseconds(1000));
  if (error.empty()) return body;
  fail(ErrorKind::kPeer, "cannot get {}: {}; check {} and --api-key", url, error, url_flag);
}

void LoadClient::finish_ended() {
  int left = 0;
  while (const CURLMsg* message = libcurl().multi_info_read(multi_.get(), &left)) {
    const CURLcode code = message->data.result;
    const auto ended = transfers_.extract(message->easy_handle);
    libcurl().multi_remove_handle(multi_.get(), ended.key());
    ended.mapped()->receiver.on_end(ended.mapped()->error(code));
  }
}

int LoadClient::on_socket(void* /*easy*/, int socket, int what, void* self, void* /*marker*/) {
  const int epoll = static_cast<LoadClient*>(self)->epoll_.get();
  epoll_ctl(epoll, EPOLL_CTL_DEL, socket, nullptr);
  if (what == CURL_POLL_REMOVE) return 0;
  epoll_event event{.data = {.fd = socket}};
  if ((what & CURL_POLL_IN) != 0) event.events |= EPOLLIN;
  if ((what & CURL_POLL_OUT) != 0) event.events |= EPOLLOUT;
  return epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event);
}

int LoadClient::on_timer(void* /*multi*/, long milliseconds, void* self) {
  static_cast<LoadClient*>(self)->timer_ =
      milliseconds < 0 ? Clock::time_point::max() : Clock::now() + Milliseconds(milliseconds);
  return 0;
}

}  // namespace lockstep
