// What a model says about itself.
#include "c_api/table.h"

namespace epkit::c_api {
namespace {

template <std::string OrtModelMetadata::* field>
struct Copy {
  void operator()(const OrtModelMetadata& metadata, OrtAllocator& allocator, char*& out) const {
    out = copy_text(metadata.*field, allocator);
  }
};

}  // namespace

void serve_metadata(OrtApi& api) {
  SERVE(ModelMetadataGetProducerName) = Copy<&OrtModelMetadata::producer_name>();
  SERVE(ModelMetadataGetGraphName) = Copy<&OrtModelMetadata::graph_name>();
  SERVE(ModelMetadataGetGraphDescription) = Copy<&OrtModelMetadata::graph_description>();
  SERVE(ModelMetadataGetDomain) = Copy<&OrtModelMetadata::domain>();
  SERVE(ModelMetadataGetDescription) = Copy<&OrtModelMetadata::description>();
  SERVE(ModelMetadataGetVersion) = [](const OrtModelMetadata& metadata, int64_t& out) {
    out = metadata.version;
  };
  SERVE(ModelMetadataLookupCustomMetadataMap) = [](const OrtModelMetadata& metadata,
                                                   OrtAllocator& allocator, std::string_view key,
                                                   char*& out) {
    const auto found = metadata.custom.find(key);
    out = found == metadata.custom.end() ? nullptr : copy_text(found->second, allocator);
  };
  SERVE(ModelMetadataGetCustomMetadataMapKeys) =
      [](const OrtModelMetadata& metadata, OrtAllocator& allocator, char**& keys, int64_t& count) {
        keys = allocate<char*>(allocator, metadata.custom.size());
        count = 0;
        for (const auto& entry : metadata.custom) {
          keys[count++] = copy_text(entry.first, allocator);
        }
      };
  api.ReleaseModelMetadata = destroy;
}

}  // namespace epkit::c_api
