#include "device/gpu/programs.h"

#include "base/alloc.h"

// From kernels/NAME.cl, by cmake/EmbedKernels.cmake.
extern const char kernel_text_dialect[], kernel_text_views[], kernel_text_tile[],
    kernel_text_elementwise[], kernel_text_rows[], kernel_text_routing[], kernel_text_matmul[],
    kernel_text_attention[], kernel_text_delta_rule[];

static const struct {
    const char *name, *text;
} files[KERNEL_FILES] = {
    {"elementwise", kernel_text_elementwise}, {"rows", kernel_text_rows},
    {"routing", kernel_text_routing},         {"matmul", kernel_text_matmul},
    {"attention", kernel_text_attention},     {"delta_rule", kernel_text_delta_rule}};

enum { THREADS = 256, SUB_GROUPS = 4, PADDING_BYTES = 16, MATMUL_DEPTH = 32 };

Program program_plain(KernelFile file) {
    return (Program){file, THREADS};
}

static Program with_tiles(KernelFile file, const GpuInfo *info, TileMode mode, NumberType type) {
    return (Program){file, SUB_GROUPS * info->width, .is_bf16 = type == TYPE_BF16,
                     .tile_mode = type == TYPE_BF16 ? (int)mode : TILE_PORTABLE};
}

Program program_matmul(const GpuInfo *info, TileMode mode, NumberType type) {
    Program program = with_tiles(FILE_MATMUL, info, mode, type);
    program.arena_bytes = 2 * MATMUL_SIDE * (MATMUL_DEPTH * (int)type_size(type) + PADDING_BYTES);
    return program;
}

// On a CPU the kernels read the size at run time, and fewer programs spare its slow compiler.
static int capacity(const GpuInfo *info, int64_t size) {
    return (int)size_round_up(size, info->is_gpu ? 32 : 128);
}

bool attention_joins_keys(const GpuInfo *info, int64_t head_size) {
    return 2 * size_round_up(head_size, 32) * TILE / info->width <= (info->width == 16 ? 64 : 128);
}

// The largest blocks that fit in shared memory, beside the kernel's small arrays.
Program program_attention(const GpuInfo *info, TileMode mode, NumberType type, int64_t head_size,
                          int role) {
    Program program = with_tiles(FILE_ATTENTION, info, mode, type);
    program.role = role;
    program.head = capacity(info, head_size);
    // A sub-group of 16 holds twice as much in each lane as one of 32.
    program.others = info->width == 16 ? TILE : role == FOR_OUT ? 4 * TILE : 2 * TILE;
    int row_bytes = program.head * (int)type_size(type) + PADDING_BYTES;
    int own_blocks = !program.is_bf16 ? 0 : role & (FOR_D_Q | FOR_D_K) ? 2 : 1;
    for (;;) {
        int owned = program.threads / info->width * TILE;
        int spare_bytes =
            4 * (program.tile_mode == TILE_MATRIX ? program.threads : owned * TILE) + 512;
        program.arena_bytes = (2 * program.others + own_blocks * owned) * row_bytes;
        if (program.arena_bytes + spare_bytes <= info->shared_bytes || owned == TILE)
            return program;
        if (program.others > TILE)
            program.others /= 2;
        else
            program.threads /= 2;
    }
}

Program program_delta_rule(const GpuInfo *info, int64_t key_size) {
    return (Program){FILE_DELTA_RULE, THREADS, 4 * capacity(info, key_size) * (DELTA_CHUNK + 1)};
}

const char *program_file_name(Program program) {
    return files[program.file].name;
}

static void add_file(Text *source, const char *name, const char *text) {
    text_printf(source, "#line 1 \"%s.cl\"\n", name);
    text_append_string(source, text);
}

void program_source(const GpuInfo *info, Program program, Text *source) {
    const struct {
        const char *name;
        int value;
    } definitions[] = {{info->dialect, 1},
                       {"WIDTH", info->width},
                       {"HAS_SUB_GROUPS", info->has_sub_groups},
                       {"IS_GPU", info->is_gpu},
                       {"THREADS", program.threads},
                       {"ARENA_BYTES", program.arena_bytes},
                       {"IS_BF16", program.is_bf16},
                       {"TILE_MODE", program.tile_mode},
                       {"ROLE", program.role},
                       {"HEAD", program.head},
                       {"OTHERS", program.others}};
    for (int i = 0; i < COUNT_OF(definitions); i++)
        text_printf(source, "#define %s %d\n", definitions[i].name, definitions[i].value);
    add_file(source, "dialect", kernel_text_dialect);
    add_file(source, "views", kernel_text_views);
    if (program.file == FILE_MATMUL || program.file == FILE_ATTENTION)
        add_file(source, "tile", kernel_text_tile);
    add_file(source, files[program.file].name, files[program.file].text);
}
