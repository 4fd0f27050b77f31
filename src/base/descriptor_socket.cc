#include "base/descriptor_socket.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/channel.h"
#include "base/error.h"

namespace lockstep {
namespace {

constexpr size_t kMostDescriptors = 4;
constexpr size_t kLongestMessage = 4096;

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(kMostDescriptors * sizeof(int))> bytes{};
};

}  // namespace

std::pair<UniqueFd, UniqueFd> DescriptorSocket::make_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_errno("cannot create a socket pair");
  }
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

bool DescriptorSocket::send(std::string_view bytes, const std::vector<int>& descriptors) const {
  LOCKSTEP_CHECK(!bytes.empty() && bytes.size() <= kLongestMessage &&
                 descriptors.size() <= kMostDescriptors);
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
  ControlBuffer control;
  if (const size_t size = descriptors.size() * sizeof(int); size > 0) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = CMSG_SPACE(size);
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_len = CMSG_LEN(size);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), descriptors.data(), size);
  }
  return sendmsg(fd(), &header, MSG_DONTWAIT | MSG_NOSIGNAL) == std::ssize(bytes);
}

std::optional<DescriptorSocket::Message> DescriptorSocket::receive(Milliseconds limit) {
  if (closed()) return {};
  pollfd readable{.fd = fd(), .events = POLLIN};
  wait_for({&readable, 1}, limit);
  Message message{std::string(kLongestMessage, '\0')};
  iovec data{message.bytes.data(), message.bytes.size()};
  ControlBuffer control;
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.bytes.data(),
                .msg_controllen = control.bytes.size()};
  const ssize_t count = recvmsg(fd(), &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (count <= 0) {
    if (count == 0 || (errno != EAGAIN && errno != EINTR)) socket_ = {};
    return {};
  }
  message.bytes.resize(count);
  const cmsghdr* rights = CMSG_FIRSTHDR(&header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return message;
  for (size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights) + at, sizeof(descriptor));
    message.descriptors.emplace_back(descriptor);
  }
  return message;
}

}  // namespace lockstep
