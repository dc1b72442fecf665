// Pallas's own errors are tested on the real thing, in tests/python/test_jax.py.
#include <gmock/gmock.h>

#include "judge/diagnose/pallas_diagnosis.h"
#include "judge/options.h"

namespace kw {
namespace {

bool text_is_jax(const std::string& text) {
  Task task;
  task.source.text = text;
  return is_jax(task);
}

TEST(Pallas, ATasksImportsTellItsFramework) {
  EXPECT_TRUE(text_is_jax("import math, jax.numpy as jnp\r\n"));
  EXPECT_TRUE(text_is_jax("def f(x):\n    from jax import lax\n"));
  EXPECT_TRUE(text_is_jax("def f(x): return -x\ninput_shapes = [(4,)]\n"));
  EXPECT_FALSE(text_is_jax("import jax\nimport torch.nn as nn\n"));
  EXPECT_FALSE(text_is_jax("import jaxtyping  # import jax\n"));
}

std::string misfit(const PallasBlock& block, const std::string& backend, const std::string& chip) {
  PallasKernel kernel;
  kernel.backend = backend;
  kernel.blocks = {block};
  return refusal_by_chip(kernel, &chip_named(chip)).value_or(Diagnosis{}).kind;
}

TEST(Pallas, VmemHoldsWholeTilesAndTwoOfEachMovingBlock) {
  EXPECT_EQ(misfit({{4096, 1024}, {4096, 1024}}, "", "v4"), "");
  EXPECT_EQ(misfit({{4096, 1024}, {8192, 1024}}, "", "v4"), "vmem_overflow");
  EXPECT_EQ(misfit({{4096, 1024}, {8192, 1024}}, "", "v5e"), "");
  EXPECT_EQ(misfit({{65536, 1}, {65536, 1}}, "", "v4"), "vmem_overflow");
}

TEST(Pallas, AKernelFitsOnlyItsBackEndsChips) {
  EXPECT_EQ(misfit({{8, 128}, {8, 128}}, "triton", "v5e"), "wrong_backend");
  EXPECT_EQ(misfit({{8, 128}, {8, 128}}, "mosaic_tpu", "h100"), "wrong_backend");
  EXPECT_EQ(misfit({{8, 128}, {8, 128}}, "triton", "h100"), "");
}

}  // namespace
}  // namespace kw
