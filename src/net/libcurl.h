#pragma once

#include <curl/curl.h>

#include "base/shared_library.h"

namespace lockstep {

struct Libcurl {
  SharedLibrary library{"libcurl.so.4"};
  LOCKSTEP_IMPORT(curl_, easy_cleanup);
  LOCKSTEP_IMPORT(curl_, easy_escape);
  LOCKSTEP_IMPORT(curl_, easy_getinfo);
  LOCKSTEP_IMPORT(curl_, easy_header);
  LOCKSTEP_IMPORT(curl_, easy_init);
  LOCKSTEP_IMPORT(curl_, easy_perform);
  LOCKSTEP_IMPORT(curl_, easy_reset);
  LOCKSTEP_IMPORT(curl_, easy_setopt);
  LOCKSTEP_IMPORT(curl_, easy_strerror);
  LOCKSTEP_IMPORT(curl_, free);
  LOCKSTEP_IMPORT(curl_, multi_add_handle);
  LOCKSTEP_IMPORT(curl_, multi_cleanup);
  LOCKSTEP_IMPORT(curl_, multi_info_read);
  LOCKSTEP_IMPORT(curl_, multi_init);
  LOCKSTEP_IMPORT(curl_, multi_remove_handle);
  LOCKSTEP_IMPORT(curl_, multi_setopt);
  LOCKSTEP_IMPORT(curl_, multi_socket_action);
  LOCKSTEP_IMPORT(curl_, slist_append);
  LOCKSTEP_IMPORT(curl_, slist_free_all);
};

// It is loaded on first use. Its thirty libraries would otherwise delay every rank and keeper.
inline const Libcurl& libcurl() {
  static const Libcurl functions;
  return functions;
}

}  // namespace lockstep
