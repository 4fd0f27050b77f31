lockstep_test(text
  SOURCES chat_test.cc glm_and_kimi_test.cc jinja_test.cc reply_test.cc tokenizer_test.cc
    tool_calls_test.cc
  USES lockstep_text)
