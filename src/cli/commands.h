#pragma once

#include <span>

#include "cli/invocation.h"

// The subcommands, on node 0. Each returns an exit status or throws an Error.
namespace lockstep {

int serve(const Invocation& invocation);
int generate(const Invocation& invocation);
int bench(Invocation invocation);
int bench_url(const Settings& settings);
int doctor(const Invocation& invocation);  // On every node.
int plan(std::span<const Invocation> invocations);

}  // namespace lockstep
