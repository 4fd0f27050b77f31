lockstep_test(text
  SOURCES chat_test.cc jinja_test.cc reply_test.cc tokenizer_test.cc
  USES lockstep_text)
