#include "deliver/selftest.h"

#include "base/console.h"
#include "base/json.h"
#include "device/check/check.h"
#include "model/device_setup.h"

enum { GPU_SCALE = 12 };

// Of the costliest among a few large cases.
static OpCost measure_rates(Device *device, OpKind kind, CaseShape shape) {
    enum { TRIES = 4 };
    OpCost rates = {0};
    double most = 0;
    for (int number = 0; number < TRIES; number++) {
        Outcome outcome = check_run(device, kind, number, shape, true);
        for (int i = 0; i < outcome.test.op_count; i++) {
            OpCost cost = op_cost(&outcome.test.ops[i]);
            if (outcome.test.ops[i].kind != kind || cost.flops + cost.bytes <= most)
                continue;
            most = cost.flops + cost.bytes;
            rates = (OpCost){cost.flops / outcome.seconds, cost.bytes / outcome.seconds};
        }
        outcome_free(&outcome);
    }
    return rates;
}

static json_t *test_operation(Device *device, OpKind kind, int cases) {
    bool is_gpu = !device_shares_host_memory(device);
    int large_cases = cases / 6;
    double worst = 0;
    Error error;
    bool ok = check_operation(device, kind, (CheckPlan){cases - large_cases, large_cases}, &worst,
                              &error);
    // The sizes of heads that most models have, which a GPU compiles apart.
    for (int64_t size = 128; large_cases > 0 && size <= 256; size *= 2) {
        double more = 0;
        CheckPlan plan = {2, .shape = {.only_bf16 = true, .head_size = size, .key_size = 128}};
        if (ok && (kind == OP_ATTENTION_BACKWARD || kind == OP_DELTA_RULE_BACKWARD))
            ok = check_operation(device, kind, plan, &more, &error);
        worst = more > worst ? more : worst;
    }
    CaseShape timed = {true,
                       true,
                       .only_f32 = !device_has_bf16(device),
                       .only_bf16 = device_has_bf16(device),
                       128,
                       128,
                       is_gpu ? GPU_SCALE : 1};
    OpCost rates = ok && large_cases > 0 ? measure_rates(device, kind, timed) : (OpCost){0};
    if (!ok)
        console_print("%-22s FAILED: %s", op_name(kind), error.message);
    else if (rates.bytes > 0)
        console_print("%-22s ok  error %.1e  %8.1f %s", op_name(kind), worst,
                      (rates.flops > 0 ? rates.flops : rates.bytes) / 1e9,
                      rates.flops > 0 ? "GFLOP/s" : "GB/s");
    else
        console_print("%-22s ok  error %.1e", op_name(kind), worst);
    return json_pack("{s:s, s:b, s:o, s:o, s:o}", "name", op_name(kind), "passed", ok, "error",
                     json_finite(worst), "flops_per_second", json_finite(rates.flops),
                     "bytes_per_second", json_finite(rates.bytes));
}

json_t *selftest_run(const Settings *settings, Error *error) {
    Mesh mesh = mesh_alone();
    Device *device = setup_device(&mesh, settings, error);
    if (!device)
        return NULL;
    console_print("kernels  %s", device_description(device));
    json_t *operations = json_array();
    int passed = 0;
    for (OpKind kind = 0; kind < OP_KINDS; kind++) {
        json_t *operation = test_operation(device, kind, (int)settings->cases);
        passed += json_is_true(json_object_get(operation, "passed"));
        json_array_append_new(operations, operation);
    }
    const char *description = device_description(device);
    json_t *result =
        json_pack("{s:o, s:i, s:i, s:o}", "device", json_from_string(description), "passed", passed,
                  "failed", OP_KINDS - passed, "operations", operations);
    device_close(device);
    return result;
}
