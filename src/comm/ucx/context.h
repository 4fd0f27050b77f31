#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"

namespace lockstep::ucx {

template <class T>
using Handle = std::unique_ptr<T, void (*)(T*)>;

// A context for tagged messages over shared memory, RDMA, and TCP on the interface that has
// `local_address`. The user's UCX_* variables take precedence.
Handle<ucp_context> open_context(const std::string& local_address);
// The same for a KvChannel's active messages. A wildcard address takes every interface. It uses no
// RDMA port but `rdma_port`, which UCX_NET_DEVICES must allow.
Handle<ucp_context> open_kv_context(const std::string& local_address, const std::string& rdma_port);

// Throws "<action>: <UCX's text>", with the last error that UCX logged, which often says more.
void check(ucs_status_t status, std::string_view action, ErrorKind kind = ErrorKind::kSystem);

}  // namespace lockstep::ucx
