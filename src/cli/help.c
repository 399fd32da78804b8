// --help, the man page and bash's completion, from the tables of commands and settings.
#include "cli/help.h"

#include "base/alloc.h"
#include "base/settings_table.h"

#include <string.h>

#define USAGE "[RUN.yaml] [--key value ...]"
#define EXIT_CODES                                                                                 \
    "0 done; 1 failed while running; 2 bad input, nothing was done;\n"                             \
    "75 stopped early with a checkpoint, run it again to go on.\n"

Text help_overview(void) {
    Text out = {0};
    text_append_string(&out, "firn trains language models.\n\nUsage: firn COMMAND " USAGE "\n\n");
    for (const Command *command = commands; command->name; command++)
        text_printf(&out, "  %-10s%s\n", command->name, command->summary);
    text_append_string(
        &out, "\n`firn COMMAND --help` lists a command's settings.\nExit codes: " EXIT_CODES);
    return out;
}

Text help_for_command(const Command *command) {
    Text out = {0};
    text_printf(&out, "%s\n\nUsage: firn %s " USAGE "\n\n  firn %s %s\n", command->summary,
                command->name, command->name, command->example);
    settings_describe(command->id, &out);
    return out;
}

static void append_roff(Text *out, const char *before, const char *words, const char *after) {
    text_append_string(out, before);
    for (; *words; words++) {
        const char *name = *words == '\\'   ? "\\e"
                           : *words == '-'  ? "\\-"
                           : *words == '\'' ? "\\(aq"
                                            : NULL;
        text_append(out, name ? name : words, name ? (int64_t)strlen(name) : 1);
    }
    text_append_string(out, after);
}

static void write_man_page(Text *out) {
    text_append_string(out,
                       ".TH FIRN 1 \"\" \"firn " FIRN_VERSION "\"\n.ad l\n.nh\n"
                       ".SH NAME\nfirn \\- plan, train and export language models\n.SH SYNOPSIS\n");
    append_roff(out, ".B firn\n.I COMMAND\n", USAGE, "\n.SH DESCRIPTION\n");
    text_append_string(out, "One YAML run file serves all commands, and a flag overrides it.\n"
                            "Results go to stdout, and progress to stderr.\n.SH COMMANDS\n");
    for (const Command *command = commands; command->name; command++) {
        text_printf(out, ".TP\n.B %s\n", command->name);
        append_roff(out, "", command->summary, "\n.nf\n");
        text_printf(out, "firn %s", command->name);
        append_roff(out, " ", command->example, "\n.fi\n");
    }
    text_append_string(out, ".SH SETTINGS\nDefaults are in brackets.\n");
    for (const Setting *setting = settings_table; setting->name; setting++) {
        if (setting->group)
            text_printf(out, ".SS %s\n", setting->group);
        Text help = setting_summary(setting);
        text_printf(out, ".TP\n.B \\-\\-%s\n", setting->name);
        append_roff(out, "\\&", help.bytes, "\n");
        text_free(&help);
    }
    text_append_string(out, ".SH EXIT STATUS\n" EXIT_CODES ".SH SEE ALSO\nThe manual begins in\n"
                            ".I share/firn/README.md\nunder the same prefix as this page.\n");
}

// The flags of a command and the values of a flag; bash falls back on file names.
static void write_completion(Text *out) {
    text_append_string(
        out, "# shellcheck shell=bash\n_firn() {\n"
             "    local word=${COMP_WORDS[COMP_CWORD]} key=${COMP_WORDS[COMP_CWORD - 1]} choices=\n"
             "    [[ $word == = ]] && word=\n"
             "    [[ $key == = ]] && key=${COMP_WORDS[COMP_CWORD - 2]}\n"
             "    if ((COMP_CWORD == 1)) || [[ $key == help ]]; then\n"
             "        choices='help");
    for (const Command *command = commands; command->name; command++)
        text_printf(out, " %s", command->name);
    text_append_string(out, " --version'\n    elif [[ $word == -* ]]; then\n"
                            "        case ${COMP_WORDS[1]} in\n");
    for (const Command *command = commands; command->name; command++) {
        text_printf(out, "        %s) choices='--help", command->name);
        for (const Setting *setting = settings_table; setting->name; setting++)
            if (setting->commands & command->id)
                text_printf(out, " --%s", setting->name);
        text_append_string(out, "' ;;\n");
    }
    text_append_string(out, "        esac\n    else\n        case $key in\n");
    for (const Setting *setting = settings_table; setting->name; setting++)
        if (setting->choices || setting->kind == SETTING_SWITCH)
            text_printf(out, "        --%s) choices='%s' ;;\n", setting->name,
                        setting->choices ? setting->choices : "auto true false");
    text_append_string(out, "        esac\n    fi\n"
                            "    mapfile -t COMPREPLY < <(compgen -W \"$choices\" -- \"$word\")\n"
                            "}\ncomplete -o default -F _firn firn\n");
}

bool help_write_page(const char *topic, Text *out) {
    if (strcmp(topic, "settings") == 0)
        settings_reference_page(out);
    else if (strcmp(topic, "man") == 0)
        write_man_page(out);
    else if (strcmp(topic, "bash") == 0)
        write_completion(out);
    return out->length > 0;
}
