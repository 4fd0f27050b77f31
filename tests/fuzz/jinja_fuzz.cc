// The input is a template, and may go on with a zero byte and an object of variables.
#include "base/json.h"
#include "fuzz/fuzz.h"
#include "text/jinja/template.h"
#include "text/utf8.h"

namespace lockstep::test {

void fuzz_jinja(std::string_view input) {
  constexpr std::string_view kUsual = R"({"add_generation_prompt": true, "bos_token": "<s>",
    "messages": [{"role": "system", "content": " Sé breve\n"}, {"role": "user", "content": "1+1?"},
      {"role": "assistant", "content": "<think>a</think>b", "tool_calls": [
        {"type": "function", "function": {"name": "add", "arguments": {"a": [1, 2.5, null]}}}]},
      {"role": "tool", "content": "2"}],
    "tools": [{"type": "function", "function": {"name": "add", "parameters": {}}}]})";
  static const Json usual = parse_json(kUsual, "the variables");
  const jinja::Template compiled(take_part(input), "the input");
  const Json variables = input.empty() ? usual : parse_json(input, "the variables");
  if (variables.is_object()) LOCKSTEP_CHECK(is_utf8(compiled.render(variables)));
}

}  // namespace lockstep::test
