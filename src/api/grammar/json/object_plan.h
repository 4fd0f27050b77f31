#pragma once

#include <cstdint>
#include <vector>

#include "api/grammar/json/schema.h"

namespace lockstep::grammar {

// How objects of one shape are written: the listed members in their order, then any others.
struct ObjectPlan {
  struct Member {
    Regex keys;
    AllOf value;
    bool required = false;
  };

  std::vector<Member> listed;  // Each has one key.
  std::vector<Member> others;  // Their keys overlap neither each other's nor the listed ones.
  int32_t min_members = 0;
  int32_t max_members = kUnbounded;
};

// Plans that together write the objects of `shape`.
std::vector<ObjectPlan> plan_objects(const ObjectShape& shape, Schema& schema,
                                     const SchemaDocument& document, RegexPool& pool,
                                     Budget& budget);

}  // namespace lockstep::grammar
