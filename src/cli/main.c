// Picks the command, reads its settings and turns its outcome into the exit code.
#include "cli/commands.h"

#include "base/alloc.h"
#include "base/console.h"
#include "base/files.h"
#include "base/json.h"
#include "base/settings_table.h"
#include "train/stop.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    const char *name;
    CommandId id;
    CommandFunction *run;
    const char *summary, *example;
} Command;

static const Command commands[] = {
    {"train", COMMAND_TRAIN, command_train,
     "Pretrain or fine-tune a model. The same command resumes.",
     "--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name chats.jsonl \\\n"
     "    --use_peft --learning_rate 2e-4 --output_dir runs/first"},
    {"data", COMMAND_DATA, command_data, "Show what the model will see of a data set.",
     "--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name chats.jsonl"},
    {"plan", COMMAND_PLAN, command_plan,
     "Say whether a run fits, how long it takes, and its best layout.",
     "run.yaml --site lumi-g --nodes 1"},
    {"tune", COMMAND_TUNE, command_tune,
     "Find the fastest layout by short real runs, of firn or of a command after --.",
     "run.yaml --ranks 8"},
    {"submit", COMMAND_SUBMIT, command_submit,
     "Check a run and queue it as a chain of Slurm jobs; also a command after --.",
     "run.yaml --site lumi-g --account project_123"},
    {"status", COMMAND_CHAIN, command_status, "Show a run's jobs, step, loss and ETA.",
     "runs/first"},
    {"cancel", COMMAND_CHAIN, command_cancel, "End a run's whole chain.", "runs/first"},
    {"doctor", COMMAND_DOCTOR, command_doctor,
     "Explain a job's failure from its logs or its folder, or check a job script.",
     "slurm-123.out"},
    {"report", COMMAND_REPORT, command_report, "Write one HTML page about one or several runs.",
     "runs/first runs/second --output report.html"},
    {"synth", COMMAND_SYNTH, command_synth,
     "Have other models write training data. The same command resumes.",
     "--dataset_name seeds.jsonl --roles roles.yaml --output records.jsonl \\\n"
     "    --base_url http://localhost:8000/v1"},
    {"merge", COMMAND_MERGE, command_merge, "Add a LoRA adapter into its base model's weights.",
     "--model_name_or_path runs/first --output runs/merged"},
    {"export", COMMAND_EXPORT, command_export,
     "Write a model, with its adapter, as a GGUF for llama.cpp.",
     "--model_name_or_path runs/first --quant q4_k_m --output first.gguf"},
    {"eval", COMMAND_EVAL, command_eval, "Measure loss and perplexity on a data set.",
     "--model_name_or_path runs/first --dataset_name held_out.jsonl"},
    {"generate", COMMAND_GENERATE, command_generate, "Answer or continue a prompt.",
     "--model_name_or_path runs/first --prompt 'What is firn?'"},
    {"selftest", COMMAND_SELFTEST, command_selftest,
     "Check every operation on a device, and time it.", "--device cuda"},
    {"job", COMMAND_CHAIN, command_job, "What a chain's script runs; not for use by hand.",
     "runs/first -- srun COMMAND"},
};

void command_print_json(json_t *result) {
    char *line = json_line(result);
    puts(line);
    free(line);
    json_decref(result);
}

static void print_overview(FILE *out) {
    fputs("firn trains language models.\n\nUsage: firn COMMAND [RUN.yaml] [--key value ...]\n\n",
          out);
    for (int64_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-10s%s\n", commands[i].name, commands[i].summary);
    fputs("\n`firn COMMAND --help` lists a command's settings.\n"
          "Exit codes: 0 done; 1 failed while running; 2 bad input, nothing was done;\n"
          "75 stopped early with a checkpoint, run it again to go on.\n",
          out);
}

// Without a command, the reference page of all settings.
static int print_settings(const Command *command) {
    Text help = {0};
    if (command) {
        text_printf(&help, "%s\n\nUsage: firn %s [RUN.yaml] [--key value ...]\n\n  firn %s %s\n",
                    command->summary, command->name, command->name, command->example);
        settings_describe(command->id, &help);
    } else {
        settings_reference_page(&help);
    }
    fputs(text_string(&help), stdout);
    text_free(&help);
    return 0;
}

static const Command *find_command(const char *name) {
    const Command *nearest = commands;
    for (int64_t i = 0; i < COUNT_OF(commands); i++)
        if (string_distance(name, commands[i].name) < string_distance(name, nearest->name))
            nearest = &commands[i];
    if (strcmp(name, nearest->name) == 0)
        return nearest;
    console_print("firn: there is no command \"%s\". Did you mean %s? See firn --help.", name,
                  nearest->name);
    return NULL;
}

static bool asks_for_help(const char *argument) {
    return strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0;
}

// A run file names the model that a run starts from, which is easily taken for its result.
static void explain_model(const Command *command, const Settings *settings) {
    if ((command->id & (COMMAND_EVAL | COMMAND_GENERATE)) &&
        settings_given(settings, "output_dir") && path_is_folder(settings->output_dir) &&
        settings->model_name_or_path && !settings->adapter_name_or_path &&
        !string_starts_with(settings->model_name_or_path, settings->output_dir))
        console_notice("this uses %s. For the run's result, add --model_name_or_path %s%s.",
                       settings->model_name_or_path, settings->output_dir,
                       settings->from_scratch ? " --from_scratch false" : "");
}

static bool read_settings(const Command *command, Settings *settings, int count, char **arguments,
                          Error *error) {
    bool takes_command =
        (command->id & (COMMAND_TUNE | COMMAND_SUBMIT)) || command->run == command_job;
    bool ok = command->id & (COMMAND_PLAN | COMMAND_TUNE | COMMAND_SUBMIT)
                  ? settings_parse_for_stack(settings, count, arguments, error)
              : command->id & (COMMAND_CHAIN | COMMAND_DOCTOR | COMMAND_REPORT)
                  ? settings_parse_inputs(settings, count, arguments, error)
                  : settings_parse(settings, count, arguments, error);
    return ok && (settings->command.count == 0 || takes_command ||
                  fail_input(error, "%s takes no command after --. Remove it.", command->name));
}

static int run_command(const Command *command, int count, char **arguments) {
    for (int i = 0; i < count && strcmp(arguments[i], "--") != 0; i++)
        if (asks_for_help(arguments[i]))
            return print_settings(command);
    Settings settings = {0};
    Error error = {0};
    Mesh mesh = mesh_alone();
    if (command->id == COMMAND_TRAIN)
        stop_watch(); // a warning may come before MPI has started
    bool ok =
        (!(command->id & (COMMAND_TRAIN | COMMAND_EVAL)) ||
         mesh_open(&mesh, command->id == COMMAND_TRAIN, &error)) &&
        mesh_agree(&mesh, read_settings(command, &settings, count, arguments, &error), &error);
    if (ok) {
        mesh.timeout = settings.ddp_timeout;
        explain_model(command, &settings);
    }
    ok = ok && command->run(&settings, &mesh, &error);
    stop_defer(); // a launcher answers the first rank's exit with SIGTERM to the others
    settings_free(&settings);
    if ((fflush(stdout) != 0 || ferror(stdout)) && ok)
        ok = fail_runtime(&error, "cannot write the result to stdout. Is the disk full?");
    if (!ok)
        console_print("firn: %s", error.message);
    mesh_close(&mesh);
    return ok ? 0 : (int)error.kind;
}

int main(int count, char **arguments) {
    signal(SIGXFSZ, SIG_IGN); // a file-size limit then reads as a full disk
    if (count < 2) {
        print_overview(stderr);
        return ERROR_INPUT;
    }
    if (strcmp(arguments[1], "--version") == 0) {
        puts("firn " FIRN_VERSION);
        return 0;
    }
    bool help = asks_for_help(arguments[1]) || strcmp(arguments[1], "help") == 0;
    if (help && count == 2) {
        print_overview(stdout);
        return 0;
    }
    if (help && strcmp(arguments[2], "settings") == 0)
        return print_settings(NULL);
    const Command *command = find_command(arguments[help ? 2 : 1]);
    if (!command)
        return ERROR_INPUT;
    return help ? print_settings(command) : run_command(command, count - 2, arguments + 2);
}
