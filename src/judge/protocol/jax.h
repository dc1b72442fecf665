#pragma once

#include "judge/protocol/candidate.h"

// What only JAX's workers answer.
namespace kw::protocol {

struct StartJax {
  bool on_gpu = false;
  bool is_for_tpu = false;
  KW_REQUEST("start", void, on_gpu, is_for_tpu)
};

struct JaxInputs {
  std::vector<Extents> shapes;
  Names dtypes;
};
KW_RECEIVED(JaxInputs, shapes, dtypes)

/// The reference's worker traces the task.
struct DescribeTask {
  const Task& task;
  KW_REQUEST("describe", JaxInputs, task)
};

struct CompileOnDevice {
  KW_REQUEST("compile_on_device", void)
};

/// Of the jitted reference.
struct TimePeerOnDevice {
  KW_REQUEST("peer_device_ms", double)
};

/// A device that is not here, in JAX's words.
struct JaxChip {
  std::string platform;
  std::string kind;
  int capability = 0;
};
KW_SENT(JaxChip, platform, kind, capability)

/// Loads and traces the candidate at the task's sizes.
struct Inspect {
  const Task& task;
  const std::string& text;
  const std::string& name;
  std::optional<JaxChip> chip;
  KW_REQUEST("inspect", void, task, text, name, chip)
};

struct Lower {
  std::optional<JaxChip> chip;  ///< none for this machine's device
  KW_REQUEST("lower", void, chip)
};

/// Scratch memory has none of what is optional.
struct CallBlock {
  Extents shape;
  int64_t element_bytes = 0;
  std::optional<Extents> array;
  std::optional<bool> in_vmem;
  std::optional<bool> overwrites_operand;
  std::optional<int64_t> overhang_written;
};
KW_RECEIVED(CallBlock, shape, element_bytes, array, in_vmem, overwrites_operand, overhang_written)

/// One place where a kernel is called.
struct PallasCall {
  std::string name;
  std::string backend;
  bool interpreted = false;
  Extents grid;
  std::vector<CallBlock> blocks;
  std::vector<CallBlock> scratch;
  int64_t argument_bytes = 0;
  LaunchSettings settings;
  std::optional<int> line;
  std::optional<int64_t> shared_bytes;
  std::optional<Listings> listings;
};
KW_RECEIVED(PallasCall, name, backend, interpreted, grid, blocks, scratch, argument_bytes, settings, line, shared_bytes,
            listings)

struct JaxProgram {
  std::vector<PallasCall> kernels;
  Names library_calls;
  std::string jaxpr;
  std::string stablehlo;
};
KW_RECEIVED(JaxProgram, kernels, library_calls, jaxpr, stablehlo)

struct ListPallasKernels {
  bool listings = false;
  KW_REQUEST("pallas_kernels", JaxProgram, listings)
};

/// Each once, those inside kernels too. A `while` that only counts is named `fori_loop`.
struct ListPrimitives {
  KW_REQUEST("primitives", Names)
};

}  // namespace kw::protocol
