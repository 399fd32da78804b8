#include "data/files/listing.h"

#include "base/alloc.h"
#include "base/console.h"
#include "base/files.h"
#include "base/settings_table.h"

#include <glob.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { DEEPEST_FOLDER = 16 };

FileKind file_kind(const char *path) {
    static const char *const endings[] = {[FILE_JSON] = "jsonl json ndjson",
                                          [FILE_CSV] = "csv",
                                          [FILE_TSV] = "tsv tab",
                                          [FILE_TEXT] = "txt text md",
                                          [FILE_FASTA] = "fasta fa faa fna ffn fas",
                                          [FILE_MEGATRON] = "bin idx",
                                          [FILE_COLUMNAR] = "parquet arrow feather"};
    char *name = alloc_string(basename(path));
    char *dot = strrchr(name, '.');
    if (dot && setting_word_in(dot + 1, "gz gzip zst zstd xz bz2")) {
        *dot = '\0';
        dot = strrchr(name, '.');
    }
    FileKind kind = FILE_COLUMNAR;
    while (kind > FILE_UNKNOWN && !(dot && setting_word_in(dot + 1, endings[kind])))
        kind--;
    free(name);
    return kind;
}

char *megatron_partner(const char *path, const char *ending) {
    return alloc_format("%.*s.%s", (int)(strrchr(path, '.') - path), path, ending);
}

static void add_file(StringList *paths, const char *path) {
    char *listed =
        file_kind(path) == FILE_MEGATRON ? megatron_partner(path, "idx") : alloc_string(path);
    if (file_kind(path) != FILE_MEGATRON || !string_list_has(paths, listed))
        string_list_add(paths, listed);
    free(listed);
}

static bool name_starts_with(const char *path, const char *const *words) {
    while (*words && strncasecmp(basename(path), *words, strlen(*words)) != 0)
        words++;
    return *words != NULL;
}

static bool add_folder(StringList *paths, const char *folder, int depth, Error *error) {
    static const char *const descriptions[] = {
        "readme", "license", "licence", "dataset_info", "dataset_dict.", "state.json", NULL};
    StringList names = {0};
    bool ok = (depth < DEEPEST_FOLDER ||
               fail_input(error, "%s: the folders nest too deeply. Look for a link to a parent.",
                          folder)) &&
              folder_list(folder, &names, error);
    for (int64_t i = 0; ok && i < names.count; i++) {
        if (names.items[i][0] == '.')
            continue;
        char *path = path_join(folder, names.items[i]);
        if (path_is_folder(path))
            ok = add_folder(paths, path, depth + 1, error);
        else if (file_kind(path) != FILE_UNKNOWN && !name_starts_with(path, descriptions))
            add_file(paths, path);
        else
            console_notice("%s is left out: by its name it holds no data.", path);
        free(path);
    }
    string_list_free(&names);
    return ok;
}

static bool check_one_split(const StringList *paths, const char *folder, Error *error) {
    static const char *const training[] = {"train", NULL};
    static const char *const held_out[] = {"test", "valid", "val.", "eval", "dev.", NULL};
    const char *found[2] = {0};
    for (int64_t i = 0; i < paths->count; i++) {
        found[0] = name_starts_with(paths->items[i], training) ? paths->items[i] : found[0];
        found[1] = name_starts_with(paths->items[i], held_out) ? paths->items[i] : found[1];
    }
    return !found[0] || !found[1] ||
           fail_input(error,
                      "%s holds both %s and %s, which looks held out. Name the files that you "
                      "mean with a glob, such as 'train*' or '*' in that folder.",
                      folder, basename(found[0]), basename(found[1]));
}

static bool add_matches(StringList *paths, const char *pattern, Error *error) {
    glob_t matches;
    bool ok = true;
    if (glob(pattern, GLOB_BRACE | GLOB_TILDE, NULL, &matches) == 0)
        for (size_t i = 0; ok && i < matches.gl_pathc; i++) {
            if (path_is_folder(matches.gl_pathv[i]))
                ok = add_folder(paths, matches.gl_pathv[i], 0, error);
            else
                add_file(paths, matches.gl_pathv[i]);
        }
    globfree(&matches);
    return ok;
}

bool data_files_list(const char *name, StringList *paths, Error *error) {
    char *index = alloc_format("%s.idx", name);
    bool ok = true;
    if (path_is_folder(name))
        ok = add_folder(paths, name, 0, error) && check_one_split(paths, name, error);
    else if (access(name, F_OK) == 0 || path_is_file(index))
        add_file(paths, access(name, F_OK) == 0 ? name : index);
    else
        ok = add_matches(paths, name, error);
    free(index);
    string_list_sort(paths);
    for (int64_t i = 0; ok && i < paths->count; i++)
        ok = path_is_file(paths->items[i]) ||
             fail_input(error, "%s is missing or no regular file. %s", paths->items[i],
                        file_kind(paths->items[i]) == FILE_MEGATRON
                            ? "A .bin file needs its .idx beside it."
                            : "Save the data in a file first.");
    return ok &&
           (paths->count > 0 ||
            fail_input(error,
                       "%s: no data file has this name. Check the path; a data set on the hub "
                       "must be downloaded first.",
                       name));
}
