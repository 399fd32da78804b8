// Spreads a kernel's tasks over the threads.
#include "device/cpu/cpu.h"

#include <omp.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum {
    PARALLEL_CYCLES = 20000, // below this, waking the other threads costs more than it saves
    TASK_ELEMENTS = 16384,
    TASKS_A_THREAD = 8,
};

// Denormal numbers are a hundred times slower on some processors, and decayed optimiser state and
// tiny probabilities are full of them.
#if defined(__x86_64__)
static const uint64_t flush_denormals = 0x8040; // MXCSR.FTZ and MXCSR.DAZ

static uint64_t float_mode(void) {
    return _mm_getcsr();
}

static void set_float_mode(uint64_t mode) {
    _mm_setcsr((unsigned)mode);
}
#elif defined(__aarch64__)
static const uint64_t flush_denormals = 1U << 24; // FPCR.FZ

static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
static const uint64_t flush_denormals = 0;

static uint64_t float_mode(void) {
    return 0;
}

static void set_float_mode(uint64_t mode) {
    (void)mode;
}
#endif

static void take_tasks(const CpuTasks *tasks, int thread, int64_t *next) {
    uint64_t mode = float_mode();
    set_float_mode(mode | flush_denormals);
    char *room = tasks->rooms == NULL ? NULL : tasks->rooms + thread * tasks->room_bytes;
    for (;;) {
        int64_t task;
#pragma omp atomic capture
        task = (*next)++;
        if (task >= tasks->count)
            break;
        tasks->run(tasks->job, task, room);
    }
    set_float_mode(mode);
}

void cpu_run(const Cpu *cpu, CpuTasks tasks) {
    int64_t next = 0;
    if (cpu->threads == 1 || tasks.count <= 1 || tasks.cycles < PARALLEL_CYCLES) {
        take_tasks(&tasks, 0, &next);
        return;
    }
    // Always the whole team: OpenMP ends and restarts threads when a team's size changes.
#pragma omp parallel num_threads(cpu->threads)
    take_tasks(&tasks, omp_get_thread_num(), &next);
}

typedef struct {
    const Op *op;
    CpuRowKernel *kernel;
    int64_t rows, rows_a_task;
} RowJob;

static void run_row_task(const void *data, int64_t task, char *room) {
    (void)room;
    const RowJob *job = data;
    int64_t first = task * job->rows_a_task;
    job->kernel(job->op, first, size_min(first + job->rows_a_task, job->rows));
}

void cpu_run_rows(const KernelContext *context, const Op *op, int64_t rows, int64_t cols,
                  CpuRowKernel *kernel) {
    const Cpu *cpu = context->state;
    if (rows == 0 || cols == 0)
        return;
    RowJob job = {op, kernel, rows,
                  size_max(size_divide_up(TASK_ELEMENTS, cols),
                           rows / ((int64_t)TASKS_A_THREAD * cpu->threads))};
    cpu_run(cpu, (CpuTasks){.run = run_row_task,
                            .job = &job,
                            .count = size_divide_up(rows, job.rows_a_task),
                            .cycles = (double)rows * (double)cols / 2});
}
