// What the lines so far say about a run: the course of its latest job, and at most one finding for
// each cause. So memory doesn't grow with the log.
#pragma once

#include "cluster/doctor/rules.h"

typedef struct {
    bool is_found, is_probable, ends_job;
    bool is_passing; // it is withdrawn once the loss is sound again
    char *evidence, *file;
    int64_t line, count, attempt, step;
    const char *summary, *fix; // NULL for the cause's
    json_t *figures;
} Finding;

// One job, or one start of the program within it.
typedef struct {
    int64_t job;
    int64_t steps, step, first_step; // the last is the first that it reported; 0 before
    int64_t resumed_at, checkpoint;
    double step_seconds, seconds, first_seconds; // the latter two on the progress bar
    bool knows_steps, resumes, evaluates, has_loss;
    bool is_finished, is_paused, is_cancelled, is_ended; // the last: by the scheduler
    bool has_failed, lost_peer, in_traceback, ignores_traceback, is_sparse, is_in_chain,
        prepares_data;
    double best_loss, first_scale;
    int64_t good_step, bad_losses, overflow_step, first_overflow;
    char pace_line[160];
} Attempt;

typedef struct {
    Rules *rules;
    Finding *findings;   // one for each cause
    Attempt now, before; // `before` is the last one that took steps
    int64_t attempt;
    double limit; // seconds; 0 if unknown
    bool is_limit_given, has_seen_job, has_seen_script;
    char output_dir[256], lost_line[300];
    const char *file; // where it is reading
    int64_t line;
} Patient;

// Takes over the rules.
void patient_create(Patient *patient, Rules *rules, double limit);
void patient_free(Patient *patient);
// A line, or one update of a progress bar, with a zero byte after it.
void patient_read(Patient *patient, const char *text, int64_t length);
// What follows is another job's.
void patient_next_attempt(Patient *patient);
void patient_note_step(Patient *patient, int64_t step, int64_t steps);
void patient_note_loss(Patient *patient, double loss, double norm, const char *text);

// findings.c
Finding *finding_of(const Patient *patient, const char *cause);
// Keeps the first evidence of a job, unless that was only probable.
Finding *finding_add(Patient *patient, int cause, const char *text, bool is_probable);
void finding_withdraw(Finding *finding);
void finding_from_rule(Patient *patient, const Rule *rule, const char *text,
                       const Figures *figures);
void finding_set(Finding *finding, const char *figure, json_t *value); // takes over the value

// verdict.c
// Seconds that the job needs in all, if that is known and above its limit; else 0.
double patient_overrun(const Patient *patient, int64_t fewest_steps);
void patient_note_overrun(Patient *patient);
// `cause`, `summary` and `findings`, the root first.
json_t *patient_verdict(Patient *patient);
