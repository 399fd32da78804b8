#include "cluster/checks.h"

#include "base/console.h"
#include "base/files.h"

#include <inttypes.h>
#include <math.h>
#include <sys/statvfs.h>

static bool names_job(const char *text) {
    static const char *const marks[] = {"SLURM_JOB_ID", "SLURM_JOBID", "SLURM_ARRAY_JOB_ID",
                                        "%j",           "%J",          "%A"};
    const char *current = getenv("SLURM_JOB_ID");
    bool found = current && strlen(current) > 3 && strstr(text, current);
    for (int i = 0; i < COUNT_OF(marks); i++)
        found |= strstr(text, marks[i]) != NULL;
    return found;
}

bool check_output_dir(const Settings *settings, Error *error) {
    const char *culprit = names_job(settings->output_dir) ? settings->output_dir : NULL;
    for (int64_t i = 0; i < settings->command.count; i++) {
        const char *word = settings->command.items[i];
        const char *option = strstr(word, "--output_dir");
        char *value = option ? alloc_format("%.*s", (int)strcspn(option + 13 - !option[12], " \n"),
                                            option + 13 - !option[12])
                             : NULL;
        if ((value && names_job(value)) ||
            (i > 0 && strcmp(settings->command.items[i - 1], "--output_dir") == 0 &&
             names_job(word)))
            culprit = word;
        free(value);
    }
    return !culprit || fail_input(error,
                                  "output_dir: \"%s\" holds a job id, so each job would start "
                                  "again from step 0. Give all jobs one folder.",
                                  culprit);
}

bool check_partition(const JobShape *job, Partition partition, SlurmPartition live, Error *error) {
    const char *name = job->partition ? job->partition : "the default partition";
    double limit = live.exists ? live.time_limit : partition.time_limit;
    int64_t nodes = live.exists && (partition.most_nodes == 0 || live.nodes < partition.most_nodes)
                        ? live.nodes
                        : partition.most_nodes;
    if (live.answers && !live.exists && job->partition && !strchr(job->partition, ','))
        return fail_input(error, "partition: this Slurm has no %s. sinfo lists those that it has.",
                          name);
    if (limit > 0 && job->time_limit > limit)
        return fail_input(error,
                          "time_limit: %s is above the %s of %s, so the job would wait for ever. "
                          "Lower it; the chain gets more jobs.",
                          label_duration(job->time_limit).text, label_duration(limit).text, name);
    return nodes == 0 || job->nodes <= nodes ||
           fail_input(error,
                      "nodes: %s gives a job at most %" PRId64 ", not %" PRId64
                      ". Take fewer, or another partition.",
                      name, nodes, job->nodes);
}

static bool check_memory(const json_t *plan, Error *error) {
    const char *remedy =
        json_string_at(json_array_get(json_object_get(plan, "remedies"), 0), "change");
    return json_is_true(json_object_get(plan, "fits")) ||
           fail_input(
               error,
               "this does not fit in memory: a rank needs %s and has %s. %s%s. See firn plan.",
               label_bytes(json_integer_at(plan, "memory_bytes")).text,
               label_bytes(json_integer_at(plan, "available_bytes")).text,
               remedy ? "It fits with " : "Take a smaller model", remedy ? remedy : "");
}

static double seconds_between_saves(const Settings *settings, const json_t *plan) {
    double steps = json_number_at(plan, "steps");
    double every = settings->save_steps >= 1 ? settings->save_steps : settings->save_steps * steps;
    if (strcmp(settings->save_strategy, "epoch") == 0)
        every = settings->max_steps > 0 ? steps : steps / settings->num_train_epochs;
    double seconds = strcmp(settings->save_strategy, "no") == 0 || every == 0
                         ? INFINITY
                         : every * json_number_at(plan, "step_seconds");
    return settings->command.count == 0 && settings->save_interval > 0
               ? fmin(seconds, settings->save_interval)
               : seconds;
}

static bool check_saves(const JobShape *job, Settings *settings, const json_t *plan, Error *error) {
    double safe = json_number_at(plan, "save_interval");
    if (job->time_limit == 0)
        return true;
    if (json_number_at(plan, "step_seconds") > job->time_limit)
        return fail_input(
            error,
            "one step takes about %s, longer than a job. Raise time_limit, or take more nodes.",
            label_duration(json_number_at(plan, "step_seconds")).text);
    if (settings->command.count == 0 && !settings_given(settings, "save_interval") &&
        seconds_between_saves(settings, plan) > safe) {
        char *text = alloc_format("%.0f", ceil(safe));
        INVARIANT(settings_set(settings, "save_interval", text, error));
        console_notice("save_steps is out of a job's safe reach, so save_interval is set to %s.",
                       label_duration(safe).text);
        free(text);
    }
    return seconds_between_saves(settings, plan) < job->time_limit ||
           json_integer_at(plan, "jobs") == 1 ||
           fail_input(error,
                      "no checkpoint would be due within a job of %s, so a job that is killed "
                      "loses all its work. Set save_steps to %" PRId64 "%s.",
                      label_duration(job->time_limit).text, json_integer_at(plan, "save_steps"),
                      settings->command.count == 0 ? ", or remove save_interval" : "");
}

static bool check_disk(const JobShape *job, const Settings *settings, const json_t *plan,
                       Error *error) {
    char *folder = alloc_string(job->chain->run_folder);
    struct statvfs disk = {0};
    while (statvfs(*folder ? folder : "/", &disk) != 0 && *folder)
        *strrchr(folder, '/') = '\0';
    free(folder);
    double free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    double each = json_number_at(plan, "checkpoint_bytes");
    double saves = json_number_at(plan, "jobs") + floor(3600 * json_number_at(plan, "total_hours") /
                                                        seconds_between_saves(settings, plan));
    // The oldest goes only when a new one is whole. The result takes a third of one.
    double needed = each * ((settings->save_total_limit > 0
                                 ? fmin(saves, (double)settings->save_total_limit + 1)
                                 : saves) +
                            1.0 / 3);
    if (needed <= free_bytes || disk.f_blocks == 0)
        return true;
    error_set(
        error, ERROR_INPUT,
        "output_dir: the checkpoints need %s, at %s each, and its file system has %s free. %s",
        label_bytes((int64_t)fmin(needed, 9e18)).text, label_bytes((int64_t)each).text,
        label_bytes((int64_t)free_bytes).text,
        3.5 * each < free_bytes ? "Set save_total_limit to 2." : "Choose a folder on scratch.");
    // A dry run may be made on another machine.
    if (settings->dry_run)
        console_warning("%s", error->message);
    return settings->dry_run;
}

bool check_plan(const JobShape *job, Settings *settings, const json_t *plan, Error *error) {
    return check_memory(plan, error) && check_saves(job, settings, plan, error) &&
           check_disk(job, settings, plan, error);
}
