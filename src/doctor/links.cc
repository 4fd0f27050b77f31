#include "doctor/links.h"

#include <algorithm>
#include <array>

#include "base/log.h"

namespace lockstep::checkup {
namespace {

using preflight::Finding;
using preflight::Member;
using preflight::ProbeProcess;

// What the process at one end has sent, or else why it has not.
struct Answer {
  std::string value;
  std::string error;

  LOCKSTEP_WIRE_FIELDS(value, error)
};

class Round {
 public:
  Round(NodeRendezvous& meeting, std::vector<Link> links)
      : meeting_(meeting), links_(std::move(links)) {}

  std::vector<Link> run(std::span<const Member> members, bool on_gpus) {
    for (const Link& link : links_) start_ends(link, members, on_gpus);
    const std::map<LinkEnd, std::string> addresses = gather("opening the transport");
    for (const Link& link : links_) {
      for (const auto& [end, other] : {std::pair(link.from, link.to), {link.to, link.from}}) {
        if (!link.error.empty()) children_.erase(end);
        if (children_.contains(end)) children_.at(end).send(addresses.at(other));
      }
    }
    const std::map<LinkEnd, std::string> speeds = gather("measuring the transport");
    for (Link& link : links_) {
      if (link.error.empty()) link.speed = wire::decode<LinkSpeed>(speeds.at(link.from));
    }
    return links_;
  }

 private:
  void start_ends(const Link& link, std::span<const Member> members, bool on_gpus) {
    const auto uuid_of = [&](LinkEnd end) {
      return std::ranges::find(members, end.node, &Member::node)
          ->machine.gpus.items[end.index]
          .uuid;
    };
    for (const int side : {0, 1}) {
      const LinkEnd end = side == 0 ? link.from : link.to;
      if (end.node != meeting_.options().node) continue;
      // The transport explains a stall better than a killed process can, so it gives up first.
      ProbeSetup setup{.side = side,
                       .same_node = link.within_node(),
                       .same_gpu = on_gpus && uuid_of(link.from) == uuid_of(link.to),
                       .address = meeting_.address(),
                       .deadline = meeting_.options().step_limit / 2};
      if (on_gpus) setup.gpu = end.index;
      children_.try_emplace(end, on_gpus ? "NCCL" : "UCX",
                            [&](ProbeProcess::Parent& parent) { probe_link(setup, parent); });
    }
  }

  // The next message of every end on every node. A link without both gets an error.
  std::map<LinkEnd, std::string> gather(const std::string& step) {
    const Clock::time_point start = Clock::now();
    std::vector<Answer> own;  // By LinkEnd::index.
    for (auto& [end, child] : children_) {
      own.resize(end.index + 1);
      try {
        own.back().value = child.receive(meeting_.options().step_limit, start);
      } catch (const Error& error) {
        own.back().error = error.what();
      }
    }
    auto answers = meeting_.exchange(own, step);
    std::map<LinkEnd, std::string> values;
    for (Link& link : links_) {
      if (!link.error.empty()) continue;
      for (const LinkEnd end : {link.from, link.to}) {
        const std::vector<Answer>& theirs = answers[end.node];
        const Answer answer =
            end.index < std::ssize(theirs) ? theirs[end.index] : Answer{.error = "it has left"};
        values[end] = answer.value;
        if (answer.error.empty()) continue;
        link.error +=
            fmt::format("{}on node {}, {}", link.error.empty() ? "" : "; ", end.node, answer.error);
      }
    }
    return values;
  }

  NodeRendezvous& meeting_;
  std::vector<Link> links_;
  std::map<LinkEnd, ProbeProcess> children_;
};

// Of the links that work and are like this one. 0 if they are too few to compare with.
double usual_bandwidth(std::span<const Link> links, bool within_node) {
  std::vector<double> speeds;
  for (const Link& link : links) {
    if (link.error.empty() && link.within_node() == within_node) {
      speeds.push_back(link.speed.bytes_per_second);
    }
  }
  std::ranges::sort(speeds);
  return speeds.size() < 3 ? 0 : speeds[speeds.size() / 2];
}

}  // namespace

std::vector<std::vector<Link>> plan_rounds(const std::vector<int>& nodes, int local_ranks,
                                           int rails) {
  std::vector<std::vector<Link>> rounds(2);
  for (const int node : nodes) {
    for (int index = 0; index + 1 < local_ranks; ++index) {
      rounds[index % 2].push_back({{node, index}, {node, index + 1}});
    }
  }
  // Nodes whose places have the same sum, modulo their number, cannot share a partner.
  const size_t count = nodes.size();
  rounds.resize(2 + count);
  for (size_t first = 0; first < count; ++first) {
    for (size_t second = first + 1; second < count; ++second) {
      for (int rail = 0; rail < rails; ++rail) {
        rounds[2 + (first + second) % count].push_back(
            {{nodes[first], rail}, {nodes[second], rail}});
      }
    }
  }
  std::erase_if(rounds, [](const std::vector<Link>& round) { return round.empty(); });
  return rounds;
}

std::vector<Link> measure_links(NodeRendezvous& meeting, std::span<const Member> members,
                                bool on_gpus) {
  std::vector<int> nodes;
  int gpus = INT32_MAX;
  for (const Member& member : members) {
    nodes.push_back(member.node);
    gpus = std::min(gpus, static_cast<int>(member.machine.gpus.items.size()));
  }
  const auto rounds = on_gpus ? plan_rounds(nodes, gpus, gpus) : plan_rounds(nodes, 2, 1);
  std::vector<Link> links;
  for (size_t round = 0; round < rounds.size(); ++round) {
    log::info("measuring links, round {} of {}", round + 1, rounds.size());
    for (Link& link : Round(meeting, rounds[round]).run(members, on_gpus)) {
      links.push_back(std::move(link));
    }
  }
  std::ranges::sort(links, {}, [](const Link& link) { return std::pair(link.from, link.to); });
  return links;
}

std::vector<Finding> judge_links(std::span<const Link> links, bool on_gpus) {
  if (links.empty()) return {preflight::not_checked("one GPU makes no pair")};
  const std::array usual = {usual_bandwidth(links, false), usual_bandwidth(links, true)};
  std::vector<Finding> findings;
  for (const Link& link : links) {
    const double expected = usual[link.within_node() ? 1 : 0];
    if (!link.error.empty()) {
      findings.push_back(preflight::failed(
          fmt::format("{}: {}", describe(link, on_gpus), link.error),
          "Mend whatever else is reported for these nodes. If nothing is, check the cables and "
          "the routes between their adapters."));
    } else if (link.speed.bytes_per_second < expected / 2) {
      findings.push_back(preflight::warned(
          fmt::format("{} carries {:.2f} GB/s, and the median of its like is {:.2f}",
                      describe(link, on_gpus), link.speed.bytes_per_second / 1e9, expected / 1e9),
          "Look for other traffic, a slow port, or an adapter that is far from its GPU."));
    }
  }
  if (!findings.empty()) return findings;
  return {preflight::passed(fmt::format("{} delivered the right data on {} link{}",
                                        on_gpus ? "NCCL" : "UCX", links.size(),
                                        links.size() == 1 ? "" : "s"))};
}

std::string describe(const Link& link, bool on_gpus) {
  if (on_gpus) {
    return fmt::format("node {} GPU {} - node {} GPU {}", link.from.node, link.from.index,
                       link.to.node, link.to.index);
  }
  return link.within_node() ? fmt::format("within node {}", link.from.node)
                            : fmt::format("node {} - node {}", link.from.node, link.to.node);
}

}  // namespace lockstep::checkup
