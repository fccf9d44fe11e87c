// The one symbol of the second library.
#include "c_api/python/shared.h"

namespace epkit::c_api {

extern "C" EPKIT_EXPORT const PythonApi* EpkitPythonApi() {
  static const PythonApi table = [] {
    PythonApi api{};
    for (const auto serve :
         {serve_bindings, serve_environments, serve_options, serve_runs, serve_sessions}) {
      serve(api);
    }
    return api;
  }();
  return &table;
}

}  // namespace epkit::c_api
