#pragma once

// The flags of the Python command, beyond the library's options. The compiled one has its own from
// here too.

#include <array>

namespace halfwatch::cli {

struct Flag {
  const char* names;        // separated by commas; the last is its own
  const char* placeholder;  // for its value; empty for a switch
  const char* help;
};

inline constexpr Flag kInputFlag{
    "-i,--input", "INPUT",
    "In argument order: a file from torch.save, or .npy, .npz or safetensors; "
    "SHAPE[:DTYPE[:LOW[..HIGH]]], as in 1x3x224x224 or 1x16:int64:0..999; or a plain value such as "
    "3, 0.5 or true, where the method takes one"};
inline constexpr Flag kJsonFlag{"--json", "FILE", "Save the report or plan; - for standard output"};
inline constexpr Flag kHtmlFlag{"--html", "FILE", "Save the picture; - for standard output"};
inline constexpr Flag kTableFlag{"--table", "", "Print every op's statistics too"};
inline constexpr Flag kBaselineFlag{"--baseline", "FILE",
                                    "Fail if a site is worse off than in this report"};
inline constexpr Flag kBaselineBitsFlag{"--baseline-bits", "BITS",
                                        "The headroom that a site may lose (default 1)"};
inline constexpr Flag kOutputFlag{"-o,--output", "FILE", "The repaired model: .pt, .pt2 or .onnx"};
inline constexpr Flag kMarginBitsFlag{"--margin-bits", "BITS",
                                      "The headroom that each value must have (default 1)"};
inline constexpr Flag kRescaleFlag{
    "--rescale", "", "Scale values by powers of two, so that they need no fp32 (.pt2 and ONNX)"};
inline constexpr Flag kToleranceFlag{
    "--tolerance", "SHARE", "The relative error that the written model may have (default 0.01)"};

inline constexpr Flag kDtypeFlag{"--dtype", "DTYPE",
                                 "Convert the model and its inputs: fp16, bf16, fp32"};
inline constexpr Flag kAccumulateFlag{
    "--accumulate", "DTYPE", "What an ONNX model's fp16 sums add up in: fp32 (default) or fp16"};
inline constexpr Flag kCompiledFlag{"--compiled", "HOW",
                                    "Watch a script's torch.compile by probes (default) or eager"};
inline constexpr Flag kModuleFlag{"-m", "", "Run the program as a module, as python -m does"};
inline constexpr Flag kCmakeDirFlag{"--cmake-dir", "",
                                    "Print the folder for CMake's halfwatch_DIR"};

inline constexpr std::array kFlags{
    kInputFlag,        kJsonFlag,       kHtmlFlag,       kTableFlag,     kBaselineFlag,
    kBaselineBitsFlag, kOutputFlag,     kMarginBitsFlag, kToleranceFlag, kDtypeFlag,
    kCompiledFlag,     kAccumulateFlag, kModuleFlag,     kCmakeDirFlag,  kRescaleFlag};

}  // namespace halfwatch::cli
