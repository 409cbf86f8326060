// Results as JSON text, in ASCII, so that it is safe to print.
#pragma once

#include <string>

#include "passes/pipeline.h"
#include "tools/batch.h"
#include "tools/check.h"
#include "tools/diff.h"
#include "tools/inspect.h"
#include "tools/report.h"

namespace ortopt {

std::string ToJson(const OptionValue& value);  // On one line.
std::string ToJson(const Pipeline& pipeline);  // ParsePipeline reads it back.
std::string ToJson(const Report& report);
std::string ToJson(const BatchItem& item);
std::string ToJson(const BatchReport& report);
std::string ToJson(const CheckResult& result);
std::string ToJson(const Inspection& inspection);
std::string ToJson(const Diff& diff);
std::string ToJson(const Verification& verification);  // An infinite error is null.

// The JSON Schema of pipeline files.
std::string PipelineSchema(const Registry& registry);

}  // namespace ortopt
