// The one encoder-decoder Transformer behind every model family and device.
#pragma once

#include "model/model.h"
#include "model/spec.h"

namespace knnmt {

// The spec's arrays must outlive the model.
std::shared_ptr<Model> make_transformer(const TransformerSpec& spec, const Device& device);

}  // namespace knnmt
