#include "api/grammar/json/object_plan.h"

#include <algorithm>
#include <string>
#include <utility>

namespace lockstep::grammar {
namespace {

constexpr size_t kMostKeysToList = 256;

class ObjectPlanner {
 public:
  ObjectPlanner(const ObjectShape& shape, Schema& schema, RegexPool& pool)
      : shape_(shape), schema_(schema), pool_(pool) {}

  ObjectPlan plan() {
    plan_ = {.min_members = shape_.min_members, .max_members = shape_.max_members};
    std::vector<Regex> names;
    for (const ObjectShape::Member& member : shape_.members) {
      names.push_back(pool_.literal(member.name));
      AllOf value = schema_.value_of(shape_, member);
      if (!member.required && schema_.is_empty(value)) continue;
      plan_.listed.push_back({names.back(), std::move(value), member.required});
    }
    const bool is_open = !shape_.has_properties || std::ssize(plan_.listed) < shape_.min_members;
    const Regex unlisted = pool_.complement(pool_.any_of(names));
    add_others(pool_.all_of({is_open ? kAnyString : shape_.invited_keys, unlisted}));
    if (needs_distinct_others() || !shape_.for_some.empty()) list_others();
    return plan_;
  }

  // A grammar cannot keep a key from coming twice, and then it counts once.
  bool needs_distinct_others() const {
    return !plan_.others.empty() &&
           plan_.min_members >
               std::ranges::count(plan_.listed, true, &ObjectPlan::Member::required) + 1;
  }

 private:
  // Splits the keys by the rules that apply to them.
  void add_others(Regex keys) {
    std::vector<ObjectPlan::Member>& parts = plan_.others;
    const auto add = [&](Regex some, const AllOf& value) {
      if (!schema_.is_empty(value) && !pool_.is_empty(some)) parts.push_back({some, value});
    };
    add(keys, {});
    for (const ObjectShape::KeyedValue& rule : shape_.for_each) {
      for (const ObjectPlan::Member& part : std::exchange(parts, {})) {
        add(pool_.all_of({part.keys, rule.keys}), both(part.value, rule.value));
        add(pool_.all_of({part.keys, pool_.complement(rule.keys)}), part.value);
      }
    }
  }

  // Where the other keys are few, as under an enum in propertyNames.
  void list_others() {
    std::erase_if(plan_.others, [&](const ObjectPlan::Member& other) {
      const auto names = pool_.strings(other.keys, kMostKeysToList);
      if (!names) return false;
      for (const std::string& name : *names)
        plan_.listed.push_back({pool_.literal(name), other.value});
      return true;
    });
  }

  const ObjectShape& shape_;
  Schema& schema_;
  RegexPool& pool_;
  ObjectPlan plan_;
};

}  // namespace

std::vector<ObjectPlan> plan_objects(const ObjectShape& shape, Schema& schema,
                                     const SchemaDocument& document, RegexPool& pool,
                                     Budget& budget) {
  ObjectPlanner planner(shape, schema, pool);
  std::vector<ObjectPlan> plans{planner.plan()};
  if (planner.needs_distinct_others()) {
    document.cannot_enforce(*shape.min_keyword,
                            "where more than one of the members has a free name");
  }
  for (const ObjectShape::KeyedValue& wanted : shape.for_some) {
    const auto may_be = [&](const ObjectPlan::Member& member) {
      return !schema.is_empty(both(member.value, wanted.value)) &&
             !pool.is_empty(pool.all_of({member.keys, wanted.keys}));
    };
    if (!plans.empty() && std::ranges::any_of(plans[0].others, may_be)) {
      document.cannot_enforce(*wanted.keyword, "under not, if, or a oneOf whose branches overlap");
      continue;
    }
    for (const ObjectPlan& plan : std::exchange(plans, {})) {
      for (size_t i = 0; i < plan.listed.size(); ++i) {
        if (!may_be(plan.listed[i])) continue;
        budget.allocate(2 * plan.listed.size() * sizeof(ObjectPlan::Member));
        ObjectPlan::Member& member = plans.emplace_back(plan).listed[i];
        member = {member.keys, both(member.value, wanted.value), true};
      }
    }
  }
  return plans;
}

}  // namespace lockstep::grammar
