#include "plugin/python/host.h"

namespace epkit::plugin {

void check(const OrtApi& api, OrtStatus* status) {
  if (status) {
    const Failure failure(api.GetErrorCode(status), api.GetErrorMessage(status));
    api.ReleaseStatus(status);
    throw failure;
  }
}

}  // namespace epkit::plugin
