#pragma once

#include <functional>
#include <span>

#include "cli/invocation.h"

// The subcommands, on node 0. Each returns an exit status or throws an Error.
namespace lockstep {

// `on_port` learns the HTTP port as soon as it is taken. It may be empty.
int serve(const Invocation& invocation, const std::function<void(int)>& on_port = {});
int route(const Settings& settings);
int status(const Settings& settings);
int generate(const Invocation& invocation);
int bench(Invocation invocation);
int bench_url(const Settings& settings);
int doctor(const Invocation& invocation);  // On every node.
int plan(std::span<const Invocation> invocations);

}  // namespace lockstep
