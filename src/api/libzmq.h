#pragma once

#include <zmq.h>

#include "base/shared_library.h"

namespace lockstep {

struct Libzmq {
  SharedLibrary library{"libzmq.so.5"};
  LOCKSTEP_IMPORT(zmq_, bind);
  LOCKSTEP_IMPORT(zmq_, close);
  LOCKSTEP_IMPORT(zmq_, connect);
  LOCKSTEP_IMPORT(zmq_, ctx_new);
  LOCKSTEP_IMPORT(zmq_, ctx_set);
  LOCKSTEP_IMPORT(zmq_, ctx_term);
  LOCKSTEP_IMPORT(zmq_, msg_close);
  LOCKSTEP_IMPORT(zmq_, msg_copy);
  LOCKSTEP_IMPORT(zmq_, msg_data);
  LOCKSTEP_IMPORT(zmq_, msg_init_size);
  LOCKSTEP_IMPORT(zmq_, msg_more);
  LOCKSTEP_IMPORT(zmq_, msg_recv);
  LOCKSTEP_IMPORT(zmq_, msg_send);
  LOCKSTEP_IMPORT(zmq_, msg_size);
  LOCKSTEP_IMPORT(zmq_, poll);
  LOCKSTEP_IMPORT(zmq_, setsockopt);
  LOCKSTEP_IMPORT(zmq_, socket);
  LOCKSTEP_IMPORT(zmq_, strerror);
};

// It is loaded on first use, as libcurl is.
inline const Libzmq& libzmq() {
  static const Libzmq functions;
  return functions;
}

}  // namespace lockstep
