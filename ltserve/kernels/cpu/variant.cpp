// Compiled once for each instruction set, with LT_VARIANT as its name. Everything but the table has internal linkage,
// so the linker cannot hand one variant's code to another.
#include "attention.h"
#include "linear.h"
#include "rowwise.h"
#include "sample.h"

#define LT_QUOTE(name) #name
#define LT_NAME(name) LT_QUOTE(name)

namespace lt {

const Kernels LT_VARIANT{
    LT_NAME(LT_VARIANT), pack, embed, linear, add_norm, gated_act, rope, attention, log_softmax, sample,
};

}  // namespace lt
