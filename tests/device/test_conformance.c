// Every operation, on every instruction set that this processor has, against the reference.
#include "support/conformance.h"
#include "support/support.h"

#include "device/cpu/cpu.h"

#include <math.h>

enum { SMALL_CASES = 40, LARGE_CASES = 6 };

typedef struct {
    Case test;
    float *before[MOST_OPERANDS], *after[MOST_OPERANDS];
} Outcome;

static void transfer(Stream *stream, Tensor tensor, float *values, bool up) {
    void *raw = alloc_zeroed(tensor_count(tensor), sizeof(float));
    Error error;
    type_convert(raw, tensor.type, values, TYPE_F32, tensor_count(tensor));
    if (up)
        op_upload(stream, (UploadArgs){tensor, raw});
    else
        op_download(stream, (DownloadArgs){raw, tensor});
    expect_ok(stream_wait(stream, &error), &error);
    type_convert(values, TYPE_F32, raw, tensor.type, tensor_count(tensor));
    free(raw);
}

static void fill(Outcome *outcome, int index, Stream *stream) {
    const Operand *operand = &outcome->test.operands[index];
    int64_t count = tensor_count(operand->whole);
    float *values = outcome->before[index] = alloc_zeroed(count, sizeof(float));
    outcome->after[index] = alloc_zeroed(count, sizeof(float));
    for (int64_t i = 0; i < count; i++) {
        float draw = (float)random_uniform(outcome->test.key + index, i);
        values[i] = operand->low == operand->high
                        ? 4 * draw - 2
                        : operand->low + draw * (operand->high - operand->low);
    }
    if (operand->indices)
        op_upload(stream, (UploadArgs){operand->whole, operand->indices});
    else
        transfer(stream, operand->whole, values, true);
}

static Outcome run_case(const char *device_name, int threads, OpKind kind, int number) {
    Error error;
    Outcome outcome = {{device_open(device_name, threads, &error), random_bits(kind, number),
                        .large = number >= SMALL_CASES}};
    Case *test = &outcome.test;
    expect_ok(test->device, &error);
    Stream *stream = device_stream(test->device);
    conformance_table[kind](test);
    for (int i = 0; i < test->op_count; i++)
        stream_run(stream, &test->ops[i]);
    expect_ok(device_commit(test->device, &error), &error);
    for (int i = 0; i < test->operand_count; i++)
        fill(&outcome, i, stream);
    for (int i = 0; i < test->op_count; i++)
        stream_run(stream, &test->ops[i]);
    for (int i = 0; i < test->operand_count; i++)
        if (!test->operands[i].indices && !test->operands[i].unspecified)
            transfer(stream, test->operands[i].whole, outcome.after[i], false);
    device_close(test->device);
    return outcome;
}

static void outcome_free(Outcome *outcome) {
    for (int i = 0; i < outcome->test.operand_count; i++) {
        free(outcome->test.operands[i].indices);
        free(outcome->before[i]);
        free(outcome->after[i]);
    }
}

// Relative to the operand's largest value. Attention in bf16 also rounds its weights.
static void expect_like(const Outcome *got, const Outcome *wanted, OpKind kind, const char *where) {
    const Case *test = &wanted->test;
    bool rounds_inside = test->op_count > 0 && test->ops[0].kind == OP_ATTENTION &&
                         test->ops[0].attention.q.type == TYPE_BF16;
    for (int i = 0; i < test->operand_count; i++) {
        Tensor whole = test->operands[i].whole;
        double largest = 0;
        for (int64_t j = 0; j < tensor_count(whole); j++)
            largest = fmax(largest, fabsf(wanted->after[i][j]));
        double tolerance = largest * (whole.type != TYPE_BF16 ? 2e-5
                                      : rounds_inside         ? 0x1p-6
                                                              : 0x1p-7);
        for (int64_t j = 0; j < tensor_count(whole); j++)
            if (!(fabsf(got->after[i][j] - wanted->after[i][j]) <= tolerance))
                fail_msg("%s, %s: element %lld of operand %d is %g, not %g", op_name(kind), where,
                         (long long)j, i, got->after[i][j], wanted->after[i][j]);
    }
}

static void check_operation(void **state) {
    OpKind kind = *(OpKind *)*state;
    assert_non_null(conformance_table[kind]);
    for (int number = 0; number < SMALL_CASES + LARGE_CASES; number++) {
        Outcome wanted = run_case("reference", 1, kind, number);
        // The best first: oneDNN takes a limit only before its first use.
        for (int level = cpu_best_level(); level >= 0; level--) {
            setenv("FIRN_CPU_ISA", cpu_level_name(level), 1);
            Outcome got = run_case("cpu", 1 + number % 3, kind, number);
            char *where = alloc_format("case %d on %s", number, cpu_level_name(level));
            expect_like(&got, &wanted, kind, where);
            free(where);
            outcome_free(&got);
        }
        outcome_free(&wanted);
    }
}

int main(void) {
    static OpKind kinds[OP_KINDS];
    struct CMUnitTest tests[OP_KINDS];
    for (OpKind kind = 0; kind < OP_KINDS; kind++) {
        kinds[kind] = kind;
        tests[kind] =
            (struct CMUnitTest){op_name(kind), check_operation, .initial_state = &kinds[kind]};
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
