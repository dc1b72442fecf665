#include "compiler/rewrite/rewrite.h"

namespace kw {

Graph rewrite(Graph graph) { return graph; }

}  // namespace kw
